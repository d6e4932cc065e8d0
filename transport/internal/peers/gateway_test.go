package peers

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/selector"
	"github.com/lnetgo/lnetgo/transport/internal/wheel"
	"github.com/lnetgo/lnetgo/wire"
)

var farNet = wire.MustParseNet("tcp1")

func (h *fakeHost) addRoute(gateway string) *selector.Route {
	h.must(h.AddRoutes([]selector.RouteSpec{{Net: farNet, Gateway: nid(gateway), Hops: 1}}))
	h.untilPing()
	return h.Selector.RoutesThrough(nid(gateway))[0]
}

func TestVerdictOfAGatewayCheck(t *testing.T) {
	farSideDown := answerOf(kernelFeatures, "0.9 0.9@tcp1")
	farSideDown.Info.NIs[1].Status = wire.StatusDown
	for name, test := range map[string]struct {
		answer  Answer
		err     error
		trouble string
		next    time.Duration
	}{
		"well":           {answerOf(kernelFeatures, "0.9 0.9@tcp1"), nil, "<nil>", time.Minute},
		"not a router":   {answerOf(kernelFeatures|wire.FeatureRoutingDisabled, "0.9 0.9@tcp1"), nil, "it is not forwarding", recheckAfter},
		"far side down":  {farSideDown, nil, "it reports tcp1 down", recheckAfter},
		"no far side":    {answerOf(kernelFeatures, "0.9"), nil, "it has no interface on tcp1", recheckAfter},
		"silent":         {Answer{}, errTimeout, "timed out", recheckAfter},
		"a local reason": {Answer{}, errLocal, "<nil>", probeTimeout},
	} {
		t.Run(name, func(t *testing.T) {
			h := newHost(t, "0.1", nil)
			route := h.addRoute("0.9")
			h.takePing().end(test.answer, test.err)
			h.acknowledgePushes()
			equal(t, "trouble", fmt.Sprint(h.Trouble(route)), test.trouble)
			equal(t, "alive", route.Alive(), test.trouble == "<nil>")
			equal(t, "time to the next check", h.untilPing(), test.next)
		})
	}
}

func TestGatewayChecksAreBounded(t *testing.T) {
	h := newHost(t, "0.1", nil)
	var routes []selector.RouteSpec
	for i := range MaxChecks + 10 {
		routes = append(routes, selector.RouteSpec{Net: wire.MakeNet(wire.TCP, uint16(1+i)), Gateway: nid(fmt.Sprintf("%d.%d", 1+i/256, i%256))})
	}
	h.must(h.AddRoutes(routes))
	h.pass(time.Second)
	equal(t, "checks under way", len(h.pings), MaxChecks)
	for _, ping := range h.takePings() {
		ping.end(Answer{}, errTimeout)
	}
	h.pass(wheel.Tick)
	equal(t, "checks that followed", len(h.pings), 10)
}

func TestRouteIsAvoidedOnlyIfAnotherAnswersAndItDoesNot(t *testing.T) {
	for _, answering := range []string{"", "8", "9", "8 9"} {
		t.Run("answers through "+answering, func(t *testing.T) {
			h := newHost(t, "0.1", nil)
			var routes []*selector.Route
			for _, gateway := range []string{"0.8", "0.9"} {
				routes = append(routes, h.addRoute(gateway))
				h.takePing().end(answerOf(kernelFeatures, gateway+" "+gateway+"@tcp1"), nil)
				h.acknowledgePushes()
			}
			dst := h.peer("0.11@tcp1")
			h.RequestOverdue(selector.Path{Dst: dst.Cell, Route: routes[0]}, RoutedOverdue)
			equal(t, "probes", len(h.pings), 2)
			for _, ping := range h.takePings() {
				if strings.Contains(answering, fmt.Sprint(ping.Via.Addr().As4()[3])) {
					ping.end(answerOf(kernelFeatures, "0.11@tcp1"), nil)
				}
			}
			h.pass(time.Second)
			want := answering == "9"
			equal(t, "avoided", [2]bool{dst.Cell.Avoids(routes[0]), dst.Cell.Avoids(routes[1])}, [2]bool{want, false})
			equal(t, "messages were moved", len(h.avoided) == 1, want)
		})
	}
}
