package config

import (
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/lnetgo/lnetgo/internal/escape"
	"github.com/lnetgo/lnetgo/wire"
)

// key describes a numeric setting.
type key struct {
	name     string
	min, max int
	// kernelOnly marks one that a node of ours has no use for.
	kernelOnly bool
}

const noMax = math.MaxInt32

// Each table is in the order in which lnetctl prints it.
var (
	globalKeys = []key{
		{"numa_range", 0, math.MaxUint32, false},
		{"max_interfaces", 0, noMax, true}, // the limit is always 200
		{"discovery", 0, 1, false},
		{"drop_asym_route", 0, 1, false},
		{"retry_count", 0, 255, false},
		{"transaction_timeout", 1, noMax, false},
		{"health_sensitivity", 0, 1000, false},
		{"recovery_interval", 0, noMax, true}, // recovery probes keep a faster schedule of their own
		{"router_sensitivity", 0, 100, true},  // only a gateway's status takes a route down, as in Lustre 2.17
		{"response_tracking", 0, 3, true},     // every response is timed
		{"recovery_limit", 0, noMax, false},
		{"max_recovery_ping_interval", 0, noMax, true}, // recovery probes keep a faster schedule of their own
	}
	routingKey = key{"routing", 0, 1, false}
	bufferKeys = []key{{"tiny", 0, noMax, false}, {"small", 0, noMax, false}, {"large", 0, noMax, false}}

	// In netKeys, -1 asks for the default.
	netKeys = []key{
		{"peer_timeout", -1, noMax, true}, // a router judges its peers by their health
		{"peer_credits", -1, noMax, false},
		{"peer_buffer_credits", -1, noMax, false},
		{"credits", -1, noMax, false},
	}
	lndKeys = []key{
		{"peercredits_hiw", 0, noMax, true}, // credits go back at half the queue depth
		{"map_on_demand", 0, noMax, true},
		{"concurrent_sends", 0, noMax, true},
		{"fmr_pool_size", 0, noMax, true},
		{"fmr_flush_trigger", 0, noMax, true},
		{"fmr_cache", 0, 1, true},
		{"ntx", 0, noMax, true},
		{"conns_per_peer", 0, 127, false},
		{"tos", -1, 255, false},
	}
	tunableKeys = slices.Concat(netKeys, lndKeys)

	// optionKeys are the module options that we honour and lnetctl has no key for.
	optionKeys = []key{
		{"lnet.accept_port", 1, 65535, false},
		{"lnet.accept_port_bulk", 1, 65535, false},
		{"lnet.alive_router_check_interval", math.MinInt32, noMax, false},
		{"lnet.live_router_check_interval", math.MinInt32, noMax, false},
		{"lnet.dead_router_check_interval", math.MinInt32, noMax, false},
		{"lnet.router_ping_timeout", 0, noMax, false},
		{"lnet.avoid_asym_router_failure", 0, 1, false},
		{"ksocklnd.sock_timeout", 0, noMax, false},
		{"ksocklnd.enable_csum", 0, 1, false},
		{"ko2iblnd.service", 1, 65535, false},
		{"ko2iblnd.timeout", 0, noMax, false},
		{"ko2iblnd.keepalive", 0, noMax, false},
		{"ko2iblnd.require_privileged_port", 0, 1, false},
	}

	// moduleTunables maps the options of an LND module to the tunables that they set.
	moduleTunables = map[string]string{
		"credits": "credits", "peer_credits": "peer_credits", "peer_buffer_credits": "peer_buffer_credits",
		"peer_timeout": "peer_timeout", "conns_per_peer": "conns_per_peer", "concurrent_sends": "concurrent_sends",
		"map_on_demand": "map_on_demand", "tos": "tos", "peer_credits_hiw": "peercredits_hiw",
	}
	lndModules = map[wire.NetType]string{wire.TCP: "ksocklnd", wire.O2IB: "ko2iblnd"}

	hopKey      = key{"hop", -1, 255, false}
	priorityKey = key{"priority", 0, math.MaxUint32, false}
)

func findKey(table []key, name string) (key, bool) {
	if i := slices.IndexFunc(table, func(k key) bool { return k.name == name }); i >= 0 {
		return table[i], true
	}
	return key{}, false
}

// parse reads a value of k. A switch may also be written as a word.
func (k key) parse(text string) (int, error) {
	text = strings.ToLower(strings.TrimSpace(text))
	if k.max == 1 || k.name == "map_on_demand" || k.name == "lnet_peer_discovery_disabled" {
		switch text {
		case "true", "yes", "y", "on":
			return 1, nil
		case "false", "no", "n", "off":
			return 0, nil
		}
	}
	digits, base := text, 10
	if rest, ok := strings.CutPrefix(text, "0x"); ok {
		digits, base = rest, 16
	}
	v, err := strconv.ParseInt(digits, base, 64)
	switch {
	case text == "":
		return 0, fmt.Errorf("%s has no value", k.name)
	case err == nil && base == 10 && text[0] == '0' && v > 7:
		return 0, fmt.Errorf("%s is %s, which could be octal or decimal; leave out the leading zero", k.name, escape.Quote(text))
	case err == nil && int64(k.min) <= v && v <= int64(k.max):
		return int(v), nil
	case k.max == 1:
		return 0, fmt.Errorf("%s is %s; write 0 or 1, or false or true", k.name, escape.Quote(text))
	}
	return 0, fmt.Errorf("%s is %s; write a whole number from %d to %d", k.name, escape.Quote(text), k.min, k.max)
}
