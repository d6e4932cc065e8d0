package control

import (
	"cmp"
	"fmt"
	"reflect"
	"regexp"
	"slices"
	"strings"

	"github.com/lnetgo/lnetgo/config"
	"github.com/lnetgo/lnetgo/rdma"
	"github.com/lnetgo/lnetgo/tcp"
)

// live names the fields that apply deals with. A change of any other is refused.
var live = strings.Fields(`Interfaces Peers Routes Policies Forward Logger RetryCount TransactionTimeout LNDTimeout HealthSensitivity
	RecoveryLimit NUMARange DisableDiscovery DropAsymmetric RouterBuffers RouterCheckInterval RouterPingTimeout IgnoreRouterFarSide`)

// settingNames has the fields whose setting is not their own name with dashes.
var settingNames = map[string]string{
	"TCP.Port": "accept_port", "TCP.BulkPort": "accept_port_bulk", "TCP.Checksum": "enable_csum", "TCP.Version": "hello-version",
	"RDMA.Port": "service", "RDMA.QueueDepth": "peer_credits", "RDMA.RequirePrivilegedPort": "require_privileged_port",
	"ConnsPerPeer": "conns_per_peer", "MaxConns": "connections", "MaxConnsPerAddress": "connections-per-address",
	"MaxHandshakes": "handshakes", "MaxRegisteredBytes": "registered-bytes",
}

const creditsOf = "the credits of "

var wordStart = regexp.MustCompile(`([a-z])([A-Z])`)

// fixedChanges returns the settings that differ, and that a running node cannot change.
func fixedChanges(from, to Setup) (names []string) {
	var compare func(prefix string, a, b reflect.Value)
	compare = func(prefix string, a, b reflect.Value) {
		for field, value := range a.Fields() {
			name, other := prefix+field.Name, b.FieldByIndex(field.Index)
			switch standard := map[string]int64{"TCP.Port": tcp.DefaultPort, "TCP.BulkPort": tcp.DefaultPort, "RDMA.Port": rdma.DefaultPort}[name]; {
			case !field.IsExported() || slices.Contains(live, name):
			case name == "Limits":
				compare("Limits.", value, other)
			case standard != 0 && cmp.Or(value.Int(), standard) == cmp.Or(other.Int(), standard):
			case fmt.Sprint(value) != fmt.Sprint(other):
				names = append(names, cmp.Or(settingNames[name], settingNames[field.Name], strings.ToLower(wordStart.ReplaceAllString(field.Name, "$1-$2"))))
			}
		}
	}
	compare("", reflect.ValueOf(from.Config), reflect.ValueOf(to.Config))
	compare("TCP.", reflect.ValueOf(from.TCP).Elem(), reflect.ValueOf(to.TCP).Elem())
	compare("RDMA.", reflect.ValueOf(from.RDMA).Elem(), reflect.ValueOf(to.RDMA).Elem())
	old := indexBy(from.Interfaces, nidOf)
	for _, ni := range to.Interfaces {
		if was, ok := old[ni.NID]; ok && (was.Credits != ni.Credits || was.PeerCredits != ni.PeerCredits) {
			names = append(names, creditsOf+ni.NID.String())
		}
	}
	return names
}

// CheckFlags refuses a change of the flags of "lnet serve" that files hold.
func CheckFlags(from, to []config.Setting, positions config.Positions) error {
	key := func(s config.Setting) [2]string { return [2]string{s.Name, s.Value} }
	var names []string
	for _, s := range slices.Concat(without(slices.Clone(from), to, key), without(slices.Clone(to), from, key)) {
		names = append(names, s.Name)
	}
	return needRestart(names, positions)
}

func needRestart(names []string, positions config.Positions) error {
	if names == nil {
		return nil
	}
	slices.Sort(names)
	names = slices.Compact(names)
	err := invalid("only a restart can change %s", strings.Join(names, ", "))
	for i, name := range names {
		names[i] = strings.TrimPrefix(name, creditsOf)
	}
	return locate(positions, err, names...)
}
