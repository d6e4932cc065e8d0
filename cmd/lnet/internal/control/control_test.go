package control

import (
	"bytes"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"go.yaml.in/yaml/v3"

	"github.com/lnetgo/lnetgo/config"
	"github.com/lnetgo/lnetgo/internal/testbed/testenv"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/lnd/fault"
	"github.com/lnetgo/lnetgo/tcp"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/transport/transporttest"
	"github.com/lnetgo/lnetgo/wire"
)

// A rig is a node at 10.0.0.1@tcp, with a router at 10.0.0.2@tcp that leads to tcp1.
type rig struct {
	*testing.T
	*Controller
}

func newRig(t *testing.T) rig {
	network := transporttest.NewNetwork()
	t.Cleanup(network.Close)
	c := &Controller{Drivers: config.Drivers{TCP: new(tcp.Driver)}, Faults: new(fault.Set)}
	c.NewInterface = func(nid wire.NID) (transport.Interface, error) {
		if nid.Net().Type() != wire.TCP {
			return transport.Interface{}, errors.ErrUnsupported
		}
		return transport.Interface{NID: nid, Driver: c.Faults.Wrap(network.Interface("tcp").Driver)}, nil
	}
	network.Start(transport.Config{Listen: true, Forward: true}, "10.0.0.2@tcp", "10.0.1.2@tcp1")
	c.Node = network.Start(transport.Config{Listen: true})
	r := rig{t, c}
	r.must("net add", `"NID": "10.0.0.1@tcp"`)
	r.must("route add", `"Net": "tcp1", "NIDs": "10.0.0.2@tcp"`)
	return r
}

func onFakeClock(t *testing.T, play func(rig)) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		time.Sleep(time.Second) // for the discovery of the router
		play(r)
	})
}

func requestLine(command, fields string) string {
	return `{"Version": 1, "Command": "` + command + `"` + strings.TrimSuffix(", "+fields, ", ") + "}\n"
}

func (r rig) try(command, fields string) (string, error) {
	doc, err := r.answer(r.Context(), strings.NewReader(requestLine(command, fields)))
	return string(doc), err
}

func (r rig) must(command, fields string, parts ...string) string {
	r.Helper()
	doc, err := r.try(command, fields)
	if err != nil {
		r.Fatalf("%s %s: %v", command, fields, err)
	}
	for _, part := range parts {
		if text, unwanted := strings.CutPrefix(part, "!"); strings.Contains(doc, text) == unwanted {
			r.Errorf("%s: want %q in:\n%s", command, part, doc)
		}
	}
	return doc
}

// settings is all that a change can change.
func (r rig) settings() string { return r.must("export", "") + r.must("fault show", "") }

// keyPaths returns the path of each key in a YAML or JSON document.
func keyPaths(t *testing.T, doc []byte) (paths []string) {
	var tree any
	if err := yaml.Unmarshal(doc, &tree); err != nil {
		t.Fatalf("%v in:\n%s", err, doc)
	}
	var walk func(string, any)
	walk = func(path string, v any) {
		switch v := v.(type) {
		case []any:
			for _, item := range v {
				walk(path, item)
			}
		case map[string]any:
			for key, value := range v {
				if key != "0" && key != "1" { // an item of a numbered list
					paths = append(paths, path+"/"+key)
					walk(path+"/"+key, value)
				}
			}
		}
	}
	walk("", tree)
	slices.Sort(paths)
	return slices.Compact(paths)
}

func TestViewsHaveLnetctlsKeys(t *testing.T) {
	// The memory backend has no device; docs/commands.md lists the others.
	lacking := []string{"interfaces", "available_rtr_credits", "min_rtr_credits", "refcount"}
	onFakeClock(t, func(r rig) {
		for _, noun := range []string{"net", "peer", "route", "stats"} {
			kernels, err := os.ReadFile(filepath.Join(testenv.Root(t), "config/testdata/lnetctl", noun+"-show-2.17.yaml"))
			if err != nil {
				r.Fatal(err)
			}
			ours := keyPaths(r.T, []byte(r.must(noun+" show", `"Verbose": 4`)))
			for _, path := range keyPaths(r.T, kernels) {
				if !slices.Contains(ours, path) && !slices.Contains(lacking, filepath.Base(path)) {
					r.Errorf("%s show lacks %s", noun, path)
				}
			}
			if inJSON := keyPaths(r.T, []byte(r.must(noun+" show", `"Verbose": 4, "JSON": true`))); !slices.Equal(inJSON, ours) {
				r.Errorf("%s show: JSON has %q, and YAML %q", noun, inJSON, ours)
			}
		}
		r.must("peer show", `"Verbose": 3`, "peer state: 273\n") // as in the kernel's sample
	})
}

func TestEachPeerFailureHasItsCounter(t *testing.T) {
	for status, key := range map[lnd.Status]string{
		lnd.AddressError: "address error", lnd.Unreachable: "unreachable", lnd.ConnectError: "connect error", lnd.Rejected: "rejected",
	} {
		onFakeClock(t, func(r rig) {
			r.must("fault add", fmt.Sprintf(`"Src": "*", "Dst": "10.0.0.9@tcp", "Rate": 1, "Statuses": [%d]`, status))
			if _, err := r.Node.PingWith(r.Context(), transport.PingRequest{Target: wire.ProcessID{NID: wire.MustParseNID("10.0.0.9@tcp")}, NoResend: true}); err == nil {
				r.Fatal("the rule did not hit")
			}
			const show = `"NID": "10.0.0.9@tcp", "Verbose": 2`
			r.must("peer show", show, " "+key+": 1\n")
			r.must("stats show", "", " "+status.String()+"_count: 1\n")
			r.must("stats reset", "")
			r.must("peer show", show, " "+key+": 0\n")
			r.must("stats show", "", " "+status.String()+"_count: 0\n")
		})
	}
}

var refusals = []struct{ command, fields, cause string }{
	{"dance", "", "knows no command"},
	{"net show", `"Colour": true`, "older release"},
	{"net show", `"Version": 2`, "version 1"},
	{"net add", `"NID": "10.0.0.1@tcp"`, "already"},
	{"net add", `"Net": "tcp3"`, "give --net with --if"},
	{"net add", `"IP2Nets": "tcp *.*.*.*\"\noptions lnet"`, "quotes"},
	{"net add", `"NID": "10.0.0.8@tcp", "PeerCredits": 2147483647`, "at most"},
	{"net del", `"Net": "lo"`, "is fixed"},
	{"net del", `"Net": "tcp", "Interfaces": ["absent0"]`, "no such NI"},
	{"net set", `"All": true, "Health": 1001`, "1000"},
	{"peer add", `"NID": "10.0.0.1@tcp"`, "a NID of this node"},
	{"peer add", `"NID": "10.0.0.7@tcp", "NIDs": "10.0.0.6@tcp"`, "belongs to a configured peer"},
	{"peer add", `"NID": "10.0.0.6@tcp"`, "not a primary NID"},
	{"peer add", `"NID": "10.0.0.7@tcp", "NIDs": "10.*.*.*@tcp"`, "over the limit"},
	{"peer del", `"NID": "10.0.0.5@tcp", "NIDs": "10.0.0.[6-7]@tcp"`, "has no NID 10.0.0.7@tcp"},
	{"peer del", `"NID": "10.0.0.2@tcp"`, "is a gateway"},
	{"peer set", `"ClearPreferred": true`, "either --nid or --all"},
	{"route add", `"Net": "tcp2", "NIDs": "10.0.0.3@tcp 10.0.0.1@tcp"`, "a NID of this node"},
	{"route add", `"Net": "tcp2", "NIDs": "10.0.0.3@tcp", "Priority": -1`, "a priority is from 0"},
	{"route del", `"Net": "tcp2"`, "no such route"},
	{"route explain", `"NID": "10.0.0.3@tcp9"`, "add an interface on tcp9"},
	{"udsp add", `"Src": "tcp"`, "needs --priority"},
	{"udsp add", `"Router": "10.0.0.2@tcp"`, "needs a destination"},
	{"udsp del", `"Index": 0`, "no policy"},
	{"fault add", `"Src": "*", "Dst": "*"`, "rate or an interval"},
	{"fault add", `"Src": "*", "Dst": "*", "Rate": 1, "RuleType": "bend"`, "drop or delay"},
	{"fault del", `"Src": "*", "Dst": "*"`, "no such rule"},
}

func TestARefusedRequestSaysWhyAndChangesNothing(t *testing.T) {
	onFakeClock(t, func(r rig) {
		r.must("peer add", `"NID": "10.0.0.5@tcp", "NIDs": "10.0.0.6@tcp"`)
		before := r.settings()
		for _, c := range refusals {
			if _, err := r.try(c.command, c.fields); err == nil || !strings.Contains(err.Error(), c.cause) {
				r.Errorf("%s %s: got %v, want %q", c.command, c.fields, err, c.cause)
			}
			if after := r.settings(); after != before {
				r.Fatalf("%s %s left:\n%s", c.command, c.fields, after)
			}
		}
	})
}

// undoings are changes, each with what it shows and the request that takes it back.
var undoings = []struct{ noun, add, shown, del string }{
	{"net", `"NID": "10.0.2.1@tcp2", "PeerCredits": 3`, "peer_credits: 3\n", `"Net": "tcp2"`},
	{"peer", `"NID": "10.0.0.5@tcp", "NIDs": "10.0.0.[6-8]@tcp"`, "nid: 10.0.0.8@tcp\n", `"NID": "10.0.0.5@tcp"`},
	{"route", `"Net": "o2ib", "NIDs": "10.0.0.[3-4]@tcp", "Hops": 2`, "type: multi-hop\n", `"Net": "o2ib"`},
	{"udsp", `"Dst": "tcp1", "Router": "10.0.0.2@tcp"`, "rte: 10.0.0.2@tcp\n", `"Index": 0`},
	{"fault", `"Src": "*", "Dst": "*@tcp5", "Rate": 2, "Latency": 500000000`, "la_latency: 0.5\n", `"All": true, "RuleType": "delay"`},
}

func TestAddShowDel(t *testing.T) {
	onFakeClock(t, func(r rig) {
		before := r.settings()
		for _, c := range undoings {
			r.must(c.noun+" add", c.add)
			r.must(c.noun+" show", `"Verbose": 1`, c.shown)
			r.must(c.noun+" del", c.del)
			r.must(c.noun+" show", `"Verbose": 1`, "!"+c.shown)
		}
		if after := r.settings(); after != before {
			r.Errorf("left:\n%s", after)
		}
	})
}

// FuzzRequests sends lines to one node. None may crash or hang it, a refused one
// changes nothing, and every view stays a document that is safe on a terminal.
func FuzzRequests(f *testing.F) {
	for _, c := range refusals {
		f.Add(requestLine(c.command, c.fields))
	}
	for _, c := range undoings {
		f.Add(requestLine(c.noun+" add", c.add) + requestLine(c.noun+" show", `"JSON": true`) + requestLine(c.noun+" del", c.del))
	}
	f.Add(requestLine("peer set", `"NID": "10.0.0.2@tcp", "Health": 0, "Preferred": "10.0.0.1@tcp"`))
	f.Add(requestLine("fault add", `"Src": "*", "Dst": "*", "Interval": 1, "Portals": [0], "Types": [2], "Statuses": [9], "Local": "tcp"`))
	f.Fuzz(survives)
}

func survives(t *testing.T, lines string) {
	onFakeClock(t, func(r rig) {
		for line := range strings.Lines(lines) {
			before := r.must("export", "")
			if _, err := r.answer(r.Context(), strings.NewReader(line)); err != nil && r.must("export", "") != before {
				r.Fatalf("%s failed with %v, and changed the node", line, err)
			}
			synctest.Wait()
		}
		for command := range views {
			doc, err := r.Do(r.Context(), &Request{Command: command, Verbose: 2})
			if command != "export" { // which may repeat a section, as lnetctl's importer needs
				keyPaths(r.T, doc)
			} else if _, err := config.Read(command, bytes.NewReader(doc), nil); err != nil {
				r.Errorf("%v in:\n%s", err, doc)
			}
			if bytes.ContainsFunc(doc, func(c rune) bool { return c != '\n' && (c < ' ' || c > '~') }) {
				r.Errorf("%s: %q", command, doc)
			}
			doc, jsonErr := r.Do(r.Context(), &Request{Command: command, Verbose: 2, JSON: true})
			if keyPaths(r.T, doc); err == nil && !json.Valid(doc) {
				r.Errorf("%s: %v, %q", command, jsonErr, doc)
			}
		}
	})
}

// Mutated bytes seldom make a request that parses, so this mixes valid and absurd flags.
func TestRandomRequests(t *testing.T) {
	nids := []string{`"10.0.0.1@tcp"`, `"10.0.0.2@tcp"`, `"10.0.0.3@tcp"`, `"10.0.1.2@tcp1"`, `"10.0.1.3@tcp1"`, `"0@lo"`, `"5@gni"`, `"2001:db8::1@tcp"`}
	lists := append(nids[:5:5], `"10.0.0.[1-4]@tcp"`, `"10.0.1.[3-5]@tcp1 10.0.0.3@tcp"`)
	patterns := append(nids[:5:5], `"*"`, `"*"`, `"tcp"`, `"*@tcp1"`)
	numbers, yes := []string{"-1", "0", "1", "2", "1000", "2147483648", "9223372036854775807", "-9223372036854775808"}, []string{"true"}
	values := map[string][]string{
		"NID": nids, "Preferred": nids, "NIDs": lists, "Net": {`"tcp"`, `"tcp1"`, `"o2ib"`, `"lo"`}, "Src": patterns, "Dst": patterns, "Router": patterns,
		"Credits": numbers, "PeerCredits": numbers, "Health": numbers, "Hops": numbers, "Priority": numbers, "Index": numbers,
		"Rate": numbers, "Interval": numbers, "Latency": numbers, "All": yes, "NonMultiRail": yes, "ClearPreferred": yes, "Random": yes,
		"Portals": {"[0]", "[64]"}, "Types": {"[2]", "[99]"}, "Statuses": {"[1]", "[0]", "[200]"},
	}
	flags, commands := slices.Sorted(maps.Keys(values)), append(slices.Sorted(maps.Keys(changes)), "route explain", "peer show", "udsp show")
	for seed := range uint64(*seeds) {
		random := rand.New(rand.NewPCG(seed, 0))
		pick := func(from []string) string { return from[random.IntN(len(from))] }
		var lines strings.Builder
		for range 200 {
			var given []string
			for _, name := range flags {
				if common := slices.Contains([]string{"NID", "NIDs", "Net", "Src", "Dst"}, name); random.IntN(8) == 0 || common && random.IntN(2) == 0 {
					given = append(given, `"`+name+`": `+pick(values[name]))
				}
			}
			lines.WriteString(requestLine(pick(commands), strings.Join(given, ", ")))
		}
		t.Run(fmt.Sprint(seed), func(t *testing.T) { survives(t, lines.String()) })
	}
}

var seeds = flag.Int("seeds", 4, "the runs of TestRandomRequests")
