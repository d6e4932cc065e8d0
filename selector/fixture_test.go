package selector

import (
	"errors"
	"maps"
	"strings"
	"testing"

	"github.com/lnetgo/lnetgo/wire"
)

var defaults = Config{Sensitivity: 100, Threshold: 500}

// nid reads the tests' short form, in which "2@tcp1" is 10.0.0.2@tcp1 and "2" is on tcp.
func nid(short string) wire.NID {
	if !strings.Contains(short, "@") {
		short += "@tcp"
	}
	return wire.MustParseNID("10.0.0." + short)
}

func short(n wire.NID) string {
	return strings.TrimSuffix(strings.TrimPrefix(n.String(), "10.0.0."), "@tcp")
}

func nids(list string) (all []wire.NID) {
	for name := range strings.FieldsSeq(list) {
		all = append(all, nid(name))
	}
	return all
}

type fixture struct {
	*Selector
	t testing.TB
}

func newFixture(t testing.TB, c Config, locals string) fixture {
	f := fixture{New(c), t}
	for i, n := range nids(locals) {
		_, err := f.AddLocal(n, i, nil)
		f.must(err)
	}
	return f
}

func (f fixture) must(err error) {
	f.t.Helper()
	if err != nil {
		f.t.Fatal(err)
	}
}

func (f fixture) local(name string) *Local { return f.Local(nid(name)) }
func (f fixture) ni(name string) *PeerNI   { return f.Add(wire.ProcessID{NID: nid(name)}) }

// multiRail sets a Multi-Rail peer and returns its primary NI.
func (f fixture) multiRail(list string) *PeerNI {
	f.t.Helper()
	p, _, err := f.SetPeer(PeerSpec{NIDs: nids(list), MultiRail: true})
	f.must(err)
	return p.NIs()[0]
}

func (f fixture) route(net, gateway string, hops int, priority uint32) *Route {
	f.t.Helper()
	r, err := f.AddRoute(RouteSpec{wire.MustParseNet(net), nid(gateway), hops, priority})
	f.must(err)
	return r
}

func pattern(s string) wire.Pattern {
	if s == "" {
		return wire.Pattern{}
	}
	return wire.MustParsePattern(s)
}

func (f fixture) policy(src, dst, router string, priority uint32) {
	f.t.Helper()
	f.must(f.AddPolicy(Policy{pattern(src), pattern(dst), pattern(router), priority}, -1))
}

// name gives "local>next", and ">dst" after it for a routed path.
func name(p Path) string {
	s := short(p.Local.NID()) + ">" + short(p.Next.NID())
	if p.Dst != p.Next {
		s += ">" + short(p.Dst.NID())
	}
	return s
}

func (f fixture) pick(r *Request) (p Path) {
	f.t.Helper()
	f.must(f.Select(r, &p))
	return p
}

// shares requires that many selections spread equally over just the paths listed.
func (f fixture) shares(r *Request, paths string) Path {
	f.t.Helper()
	const rounds = 12
	want, got := map[string]int{}, map[string]int{}
	var p Path
	for path := range strings.FieldsSeq(paths) {
		want[path] += rounds
		for range rounds {
			p = f.pick(r)
			got[name(p)]++
		}
	}
	if !maps.Equal(got, want) {
		e, _ := f.Explain(r)
		f.t.Fatalf("paths taken: %v, want %v; next is %v", got, want, e)
	}
	return p
}

func (f fixture) fails(r *Request, want error) {
	f.t.Helper()
	if err := f.Select(r, new(Path)); !errors.Is(err, want) {
		f.t.Fatalf("Select: %v, want %v", err, want)
	}
}

func (f fixture) path(local, next string) Path { return f.PathTo(f.local(local), f.ni(next)) }

// resend returns the request of a message whose first attempt failed on local>next.
func (f fixture) resend(dst *PeerNI, local, next string, why Failure) *Request {
	r := &Request{Dst: dst}
	r.History.Failed(f.path(local, next), why)
	return r
}

func equal[T comparable](t testing.TB, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s = %v, want %v", what, got, want)
	}
}
