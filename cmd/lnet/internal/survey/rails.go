package survey

import (
	"context"
	"slices"

	"github.com/lnetgo/lnetgo/cmd/lnet/internal/plan"
	"github.com/lnetgo/lnetgo/internal/blame"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

func (c *console) memberRails() (count int) {
	for _, m := range c.members {
		count += len(m.rails)
	}
	return count
}

// listRails lists the members' rails, and the console's on each network where some rail has
// fewer than two other partners.
func (c *console) listRails(ctx context.Context) {
	byNet := make(map[wire.Net][]blame.Rail)
	var nets []wire.Net
	for node, m := range c.members {
		kind := blame.Passive
		if m.hasAgent {
			kind = blame.Member
		} else if len(m.rails) == 1 {
			kind = blame.Kernel
		}
		for _, rail := range m.rails {
			if _, small := rail.NID.Uint64(); !small && !m.native { // a kernel would cut the caller's NID short
				continue
			}
			r, net := blame.Rail{NID: rail.NID, Node: node, Kind: kind, Speed: rail.Speed}, rail.NID.Net()
			if byNet[net] == nil {
				nets = append(nets, net)
			}
			c.rails, byNet[net] = append(c.rails, r), append(byNet[net], r)
		}
	}
	for _, net := range nets {
		if blame.NeedsConsole(byNet[net]) {
			c.standIn(ctx, byNet[net])
		}
	}
}

// standIn adds the console's rail on a network, if it has one that reaches anybody there.
func (c *console) standIn(ctx context.Context, rails []blame.Rail) {
	onNet := func(nid wire.NID) bool { return nid.Net() == rails[0].NID.Net() }
	if !slices.ContainsFunc(c.node.NIDs(), onNet) && (c.AddRail == nil || c.AddRail(ctx, rails[0].NID) != nil) {
		return
	}
	nids := c.node.NIDs()
	at := slices.IndexFunc(nids, onNet)
	if at < 0 {
		return
	}
	own := blame.Rail{NID: nids[at], Node: len(c.members), Kind: blame.Console}
	if i := slices.IndexFunc(c.rails, func(r blame.Rail) bool { return slices.Contains(nids, r.NID) }); i >= 0 {
		if own.Node = c.rails[i].Node; c.rails[i].Kind == blame.Member { // this host has a better partner
			return
		}
	}
	others := slices.DeleteFunc(slices.Clone(rails), func(r blame.Rail) bool { return r.Node == own.Node })
	for _, rail := range others[:min(len(others), 3)] {
		bounded, cancel := context.WithTimeout(ctx, c.Timeout)
		_, err := c.node.PingWith(bounded, transport.PingRequest{Target: wire.ProcessID{NID: rail.NID}, Source: own.NID, NoResend: true})
		if cancel(); err == nil {
			c.rails = append(c.rails, own)
			return
		}
	}
}

// AddRail gives a node that was started from p the NI that IP routing picks for a remote NID.
func AddRail(ctx context.Context, p *plan.Plan, node *transport.Node, remote wire.NID) error {
	source, err := p.SourceFor(remote)
	if err != nil {
		return err
	}
	ni, err := p.NewInterface(source)
	if err != nil {
		return err
	}
	return node.AddInterface(ctx, ni)
}
