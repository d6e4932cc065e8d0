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
	// ignored, unless empty, says why a node of ours has no use for it.
	ignored string
}

const (
	noMax = math.MaxInt32

	kernelOnly = "it tunes the kernel's own implementation"
	noCPTs     = "CPU partitions exist only in the kernel"
	ownProbes  = "recovery probes keep a faster schedule of their own"
)

// Each table is in the order in which lnetctl prints it.
var (
	globalKeys = []key{
		{"numa_range", 0, math.MaxUint32, ""},
		{"max_interfaces", 0, noMax, "the limit is always 200"},
		{"discovery", 0, 1, ""},
		{"drop_asym_route", 0, 1, ""},
		{"retry_count", 0, 255, ""},
		{"transaction_timeout", 1, noMax, ""},
		{"health_sensitivity", 0, 1000, ""},
		{"recovery_interval", 0, noMax, ownProbes},
		{"router_sensitivity", 0, 100, "only a gateway's status takes a route down, as in Lustre 2.17"},
		{"response_tracking", 0, 3, "every response is timed"},
		{"recovery_limit", 0, noMax, ""},
		{"max_recovery_ping_interval", 0, noMax, ownProbes},
	}
	routingKey = key{"routing", 0, 1, ""}
	bufferKeys = []key{{"tiny", 0, noMax, ""}, {"small", 0, noMax, ""}, {"large", 0, noMax, ""}}

	// In netKeys, -1 asks for the default.
	netKeys = []key{
		{"peer_timeout", -1, noMax, "a router judges its peers by their health"},
		{"peer_credits", -1, noMax, ""},
		{"peer_buffer_credits", -1, noMax, ""},
		{"credits", -1, noMax, ""},
	}
	lndKeys = []key{
		{"peercredits_hiw", 0, noMax, "credits go back at half the queue depth"},
		{"map_on_demand", 0, noMax, kernelOnly},
		{"concurrent_sends", 0, noMax, kernelOnly},
		{"fmr_pool_size", 0, noMax, kernelOnly},
		{"fmr_flush_trigger", 0, noMax, kernelOnly},
		{"fmr_cache", 0, 1, kernelOnly},
		{"ntx", 0, noMax, kernelOnly},
		{"conns_per_peer", 0, 127, ""},
		{"tos", -1, 255, ""},
	}
	tunableKeys = slices.Concat(netKeys, lndKeys)

	// optionKeys are the module options that we honour and lnetctl has no key for.
	optionKeys = []key{
		{"lnet.accept_port", 1, 65535, ""},
		{"lnet.accept_port_bulk", 1, 65535, ""},
		{"lnet.alive_router_check_interval", math.MinInt32, noMax, ""},
		{"lnet.live_router_check_interval", math.MinInt32, noMax, ""},
		{"lnet.dead_router_check_interval", math.MinInt32, noMax, ""},
		{"lnet.router_ping_timeout", 0, noMax, ""},
		{"lnet.avoid_asym_router_failure", 0, 1, ""},
		{"ksocklnd.sock_timeout", 0, noMax, ""},
		{"ksocklnd.enable_csum", 0, 1, ""},
		{"ko2iblnd.service", 1, 65535, ""},
		{"ko2iblnd.timeout", 0, noMax, ""},
		{"ko2iblnd.keepalive", 0, noMax, ""},
		{"ko2iblnd.require_privileged_port", 0, 1, ""},
	}

	// moduleTunables maps the options of an LND module to the tunables that they set.
	moduleTunables = map[string]string{
		"credits": "credits", "peer_credits": "peer_credits", "peer_buffer_credits": "peer_buffer_credits",
		"peer_timeout": "peer_timeout", "conns_per_peer": "conns_per_peer", "concurrent_sends": "concurrent_sends",
		"map_on_demand": "map_on_demand", "tos": "tos", "peer_credits_hiw": "peercredits_hiw",
	}
	lndModules = map[wire.NetType]string{wire.TCP: "ksocklnd", wire.O2IB: "ko2iblnd"}

	hopKey      = key{"hop", -1, 255, ""}
	priorityKey = key{"priority", 0, math.MaxUint32, ""}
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
