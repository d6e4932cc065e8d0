package config

import (
	"encoding"
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/lnetgo/lnetgo/internal/escape"
	"github.com/lnetgo/lnetgo/internal/units"
	"github.com/lnetgo/lnetgo/rdma"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// The sections that only lnetgo reads.
const (
	ownSection   = "lnetgo"
	serveSection = "lnet serve"
)

// nodeConfig is all that describes a node.
type nodeConfig struct {
	transport.Config
	Drivers
}

// An ownKey is a setting that no key of Lustre's can hold exactly.
type ownKey struct {
	name string
	get  func(*nodeConfig) string
	set  func(*nodeConfig, string) error
}

// ownKeys apply in this order, after Lustre's keys. A key that sets both backends is
// followed by one for o2ib alone, which an export has only if the two differ.
var ownKeys = slices.Concat(
	[]ownKey{
		ownValue("allow", parseAllow, func(n *nodeConfig) *wire.NIDList { return &n.Allow }),
		ownValue("repin", parseSwitch, func(n *nodeConfig) *bool { return &n.Repin }),
		ownValue("healthy-threshold", countUpTo(1000), func(n *nodeConfig) *int { return &n.HealthyThreshold }),
		ownValue("transaction-timeout", parseTime, func(n *nodeConfig) *time.Duration { return &n.TransactionTimeout }),
		ownValue("lnd-timeout", parseTime, func(n *nodeConfig) *time.Duration { return &n.LNDTimeout }),
		ownValue("failover-delay", parseTime, func(n *nodeConfig) *time.Duration { return &n.FailoverDelay }),
		ownValue("recovery-limit", parseTime, func(n *nodeConfig) *time.Duration { return &n.RecoveryLimit }),
		ownValue("router-check-interval", parseTime, func(n *nodeConfig) *time.Duration { return &n.RouterCheckInterval }),
		ownValue("router-ping-timeout", parseTime, func(n *nodeConfig) *time.Duration { return &n.RouterPingTimeout }),
		ownValue("hello-version", countUpTo(4), func(n *nodeConfig) *int { return &n.TCP.Version }),
		ownValue("verbs", rdma.ParseVerbs, func(n *nodeConfig) *rdma.Verbs { return &n.RDMA.Verbs }),
		ownValue("o2ib-keepalive", parseTime, func(n *nodeConfig) *time.Duration { return &n.RDMA.Keepalive }),
		{"o2ib-queue-depth", func(n *nodeConfig) string { return strconv.Itoa(n.RDMA.QueueDepth) }, setQueueDepth},
		{"o2ib-peer-credits", o2ibPeerCredits, setO2IBPeerCredits},

		ownValue("registered-bytes", parseBytes, func(n *nodeConfig) *int64 { return &n.RDMA.MaxRegisteredBytes }),
		ownValue("peers", parseCount, func(n *nodeConfig) *int { return &n.Limits.Peers }),
		ownValue("peer-nids", parseCount, func(n *nodeConfig) *int { return &n.Limits.PeerNIDs }),
		ownValue("peer-expiry", parseTime, func(n *nodeConfig) *time.Duration { return &n.Limits.PeerExpiry }),
		ownValue("operations", parseCount, func(n *nodeConfig) *int { return &n.Limits.Operations }),
		ownValue("operation-bytes", parseBytes, func(n *nodeConfig) *int64 { return &n.Limits.OperationBytes }),
		ownValue("responses", parseCount, func(n *nodeConfig) *int { return &n.Limits.Responses }),
		ownValue("lazy-messages", parseCount, func(n *nodeConfig) *int { return &n.Limits.LazyMessages }),
		ownValue("lazy-bytes", parseBytes, func(n *nodeConfig) *int64 { return &n.Limits.LazyBytes }),
		ownValue("lazy-timeout", parseTime, func(n *nodeConfig) *time.Duration { return &n.Limits.LazyTimeout }),
		ownValue("tiny-buffers", parseCount, func(n *nodeConfig) *int { return &n.RouterBuffers.Tiny }),
		ownValue("small-buffers", parseCount, func(n *nodeConfig) *int { return &n.RouterBuffers.Small }),
		ownValue("large-buffers", parseCount, func(n *nodeConfig) *int { return &n.RouterBuffers.Large }),
		ownValue("peer-buffers", parseCount, func(n *nodeConfig) *int { return &n.RouterBuffers.PerPeer }),
	},
	ofBackends("allow-nat", parseSwitch, func(d Drivers) (_, _ *bool) { return &d.TCP.AllowNAT, &d.RDMA.AllowNAT }),
	ofBackends("busy-poll", parseSwitch, func(d Drivers) (_, _ *bool) { return &d.TCP.BusyPoll, &d.RDMA.BusyPoll }),
	ofBackends("conns-per-peer", orZero(countUpTo(127)), func(d Drivers) (_, _ *int) { return &d.TCP.ConnsPerPeer, &d.RDMA.ConnsPerPeer }),
	ofBackends("tos", orZero(countUpTo(255)), func(d Drivers) (_, _ *int) { return &d.TCP.TOS, &d.RDMA.TOS }),
	ofBackends("connections", parseCount, func(d Drivers) (_, _ *int) { return &d.TCP.MaxConns, &d.RDMA.MaxConns }),
	ofBackends("connections-per-address", parseCount, func(d Drivers) (_, _ *int) { return &d.TCP.MaxConnsPerAddress, &d.RDMA.MaxConnsPerAddress }),
	ofBackends("handshakes", parseCount, func(d Drivers) (_, _ *int) { return &d.TCP.MaxHandshakes, &d.RDMA.MaxHandshakes }),
)

// Set gives a value to one of the settings of Own, such as "allow" or "peer-expiry".
// It refuses a name that does not exist and a value that does not parse.
func (s *Settings) Set(name, value string) error {
	i := slices.IndexFunc(ownKeys, func(k ownKey) bool { return k.name == name })
	if i < 0 {
		return fmt.Errorf("lnetgo has no setting %s", escape.Quote(name))
	}
	if err := ownKeys[i].set(&nodeConfig{Drivers: new(Settings).drivers()}, value); err != nil {
		return fmt.Errorf("%s: %w", name, err)
	}
	if s.Own == nil {
		s.Own = map[string]string{}
	}
	if !strings.HasPrefix(name, "o2ib-") {
		delete(s.Own, "o2ib-"+name) // it would hide the new value
	}
	s.Own[name] = value
	return nil
}

func (n *nodeConfig) applyOwn(own map[string]string) error {
	for _, k := range ownKeys {
		if value, ok := own[k.name]; ok {
			if err := k.set(n, value); err != nil {
				return fmt.Errorf("%s: %w", k.name, err)
			}
		}
	}
	return nil
}

// ownDifferences returns the settings that turn n into want, and applies them.
func (n *nodeConfig) ownDifferences(want *nodeConfig) map[string]string {
	own := map[string]string{}
	for _, k := range ownKeys {
		if value := k.get(want); value != k.get(n) {
			own[k.name] = value
			_ = k.set(n, value) // what a node runs with is valid
		}
	}
	return own
}

func ownValue[T any](name string, parse func(string) (T, error), field func(*nodeConfig) *T) ownKey {
	get := func(n *nodeConfig) string {
		if value, ok := any(*field(n)).(encoding.TextMarshaler); ok {
			text, _ := value.MarshalText()
			return string(text)
		}
		return fmt.Sprint(*field(n))
	}
	return ownKey{name, get, func(n *nodeConfig, text string) (err error) {
		*field(n), err = parse(strings.TrimSpace(text))
		return err
	}}
}

func ofBackends[T comparable](name string, parse func(string) (T, error), fields func(Drivers) (tcp, o2ib *T)) []ownKey {
	tcp := ownValue(name, parse, func(n *nodeConfig) *T { field, _ := fields(n.Drivers); return field })
	o2ib := ownValue("o2ib-"+name, orZero(parse), func(n *nodeConfig) *T { _, field := fields(n.Drivers); return field })
	return []ownKey{{name, tcp.get, func(n *nodeConfig, text string) error {
		if err := tcp.set(n, text); err != nil {
			return err
		}
		return o2ib.set(n, text)
	}}, o2ib}
}

// setQueueDepth gives way to a peer_credits that someone has edited since the export.
// A depth of 0 asks for 8 and grants any, which a kernel's key cannot say.
func setQueueDepth(n *nodeConfig, text string) error {
	depth, err := orZero(countUpTo(255))(text)
	if err != nil || n.RDMA.QueueDepth != 0 && n.RDMA.QueueDepth != queueDepth(depth) {
		return err
	}
	n.RDMA.QueueDepth = depth
	for i, ni := range n.Interfaces {
		if ni.NID.Net().Type() == wire.O2IB {
			n.Interfaces[i].PeerCredits = depth
		}
	}
	return nil
}

// o2ibPeerCredits lists NID=CREDITS. Lustre's key is taken up by the queue depth.
func o2ibPeerCredits(n *nodeConfig) string {
	var items []string
	for _, ni := range n.Interfaces {
		if ni.NID.Net().Type() == wire.O2IB {
			items = append(items, fmt.Sprintf("%s=%d", ni.NID, ni.PeerCredits))
		}
	}
	slices.Sort(items)
	return strings.Join(items, " ")
}

func setO2IBPeerCredits(n *nodeConfig, text string) error {
	for item := range strings.FieldsSeq(text) {
		name, number, _ := strings.Cut(item, "=")
		nid, nidErr := wire.ParseNID(name)
		credits, err := orZero(parseCount)(number)
		if nidErr != nil || err != nil {
			return fmt.Errorf("%s is not NID=NUMBER", escape.Quote(item))
		}
		if i := slices.IndexFunc(n.Interfaces, func(ni transport.Interface) bool { return ni.NID == nid }); i >= 0 {
			n.Interfaces[i].PeerCredits = credits
		}
	}
	return nil
}

// parseAllow refuses a blank list, which would let everyone in.
func parseAllow(text string) (wire.NIDList, error) {
	list, err := wire.ParseNIDList(text)
	if err == nil && list.IsEmpty() {
		err = errors.New("the list is empty")
	}
	return list, err
}

func parseSwitch(text string) (bool, error) {
	v, err := key{name: "the value", max: 1}.parse(text)
	return v == 1, err
}

func countUpTo(most int) func(string) (int, error) {
	return key{name: "the value", min: 1, max: most}.parse
}

var (
	parseCount = countUpTo(math.MaxInt32)
	parseBytes = aboveZero(units.ParseSize)
	parseTime  = aboveZero(units.ParseDuration)
)

func aboveZero[T ~int64](parse func(string) (T, error)) func(string) (T, error) {
	return func(text string) (T, error) {
		v, err := parse(text)
		if err == nil && v == 0 {
			err = errors.New("the value must be above zero")
		}
		return v, err
	}
}

// orZero also takes 0, which stands for the default.
func orZero[T any](parse func(string) (T, error)) func(string) (T, error) {
	return func(text string) (zero T, _ error) {
		if text == "0" {
			return zero, nil
		}
		return parse(text)
	}
}
