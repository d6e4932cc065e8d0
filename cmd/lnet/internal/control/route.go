package control

import (
	"cmp"
	"context"
	"math"
	"slices"
	"strings"

	"github.com/lnetgo/lnetgo/internal/lnetyaml"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// hopOf writes an unset hop count as lnetctl does.
func hopOf(route transport.RouteStatus) int { return cmp.Or(route.Hops, -1) }

// chosenRoutes returns those that fit every one of the request's filters.
func (c *Controller) chosenRoutes(r *Request) []transport.RouteStatus {
	return slices.DeleteFunc(c.Node.Routes(), func(route transport.RouteStatus) bool {
		return r.Net != 0 && r.Net != route.Net || !r.NIDs.IsEmpty() && !r.NIDs.Contains(route.Gateway) ||
			r.Hops != nil && *r.Hops != hopOf(route) || r.Priority != nil && *r.Priority != int(route.Priority)
	})
}

func (c *Controller) showRoutes(r *Request) (document, error) {
	return fields("route", list(c.chosenRoutes(r), func(route transport.RouteStatus) lnetyaml.Map {
		m := fields("net", route.Net, "gateway", route.Gateway)
		if r.Verbose > 0 {
			kind := map[bool]string{false: "single-hop", true: "multi-hop"}[route.Hops > 1]
			m = append(m, fields("hop", hopOf(route), "priority", route.Priority, "state", upOrDown(route.Down == nil), "type", kind)...)
			if route.Down != nil {
				m.Add("reason", route.Down.Error())
			}
		}
		return m
	})), nil
}

func (r *Request) priority() (uint32, error) {
	priority := valueOr(r.Priority, 0)
	if priority < 0 || priority > math.MaxInt32 {
		return 0, invalid("a priority is from 0 to %d", math.MaxInt32)
	}
	return uint32(priority), nil
}

func (c *Controller) addRoutes(_ context.Context, r *Request) error {
	gateways, listErr := r.expandNIDs()
	priority, priorityErr := r.priority()
	if err := cmp.Or(listErr, priorityErr); err != nil {
		return err
	} else if r.Net == 0 || len(gateways) == 0 {
		return invalid("give --net and --gateway")
	}
	return allOrNone(gateways, func(gateway wire.NID) error {
		return c.Node.AddRoute(transport.Route{Net: r.Net, Gateway: gateway, Hops: max(0, valueOr(r.Hops, 0)), Priority: priority})
	}, func(gateway wire.NID) error { return c.Node.RemoveRoute(r.Net, gateway) })
}

func (c *Controller) deleteRoutes(_ context.Context, r *Request) error {
	if r.Net == 0 && r.NIDs.IsEmpty() {
		return invalid("give --net, --gateway or both")
	}
	routes := c.chosenRoutes(r)
	if len(routes) == 0 {
		return notFound("there is no such route; 'lnet route show' lists them")
	}
	return each(routes, func(route transport.RouteStatus) error { return c.Node.RemoveRoute(route.Net, route.Gateway) })
}

func (c *Controller) explain(r *Request) (document, error) {
	if !r.NID.IsValid() || r.NID.IsAny() {
		return nil, invalid("give a NID")
	}
	e, err := c.Node.Explain(r.NID)
	if err != nil {
		text := err.Error()
		for _, reason := range e.Reasons {
			if !strings.Contains(text, reason) {
				text += "\n  " + reason
			}
		}
		return nil, &failure{text, err}
	}
	m := fields("source", e.Source, "next hop", e.NextHop, "destination", e.Destination, "distance", e.Distance)
	m.AddFilled("reasons", numbered(e.Reasons))
	return fields("path", m), nil
}
