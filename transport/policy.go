package transport

import (
	"github.com/lnetgo/lnetgo/selector"
	"github.com/lnetgo/lnetgo/wire"
)

// AddPolicy inserts a selection policy at index, or at the end for -1.
func (n *Node) AddPolicy(p Policy, index int) error {
	if err := n.checkRunning(); err != nil {
		return err
	}
	if err := n.sel.AddPolicy(p, index); err != nil {
		return invalid("%w", err)
	}
	return nil
}

// RemovePolicy removes the policy at index.
func (n *Node) RemovePolicy(index int) error {
	if err := n.checkRunning(); err != nil {
		return err
	}
	if err := n.sel.RemovePolicy(index); err != nil {
		return invalid("%w", err)
	}
	return nil
}

// Policies returns the policies in order.
func (n *Node) Policies() []Policy { return n.sel.Policies() }

// Explanation is the path that a message would take now.
type Explanation struct {
	// Source and Destination are the header's NIDs. NextHop is the gateway's NID
	// if the message is routed, and otherwise Destination.
	Source, NextHop, Destination wire.NID
	// Distance is 0 for this node, 1 on a local network, and one more a router.
	Distance int
	// Reasons says in words why this path won, or why there is none.
	Reasons []string
}

// Explain says which path a PUT or GET to target would take. It sends nothing, and
// does not affect the path of the next message.
func (n *Node) Explain(target wire.NID) (Explanation, error) {
	if err := n.checkRunning(); err != nil {
		return Explanation{}, err
	}
	id := wire.ProcessID{NID: target, PID: wire.LustrePID}
	if n.isSelf(id) {
		return Explanation{target, target, target, 0, []string{"the NID is this node's own"}}, nil
	}
	n.mu.Lock()
	defer n.unlockAside()
	p, err := n.remoteFor(id)
	if err != nil {
		return Explanation{}, err
	}
	chosen, err := n.sel.Explain(&selector.Request{Dst: p.cell})
	if err != nil {
		return Explanation{Reasons: chosen.Reasons}, n.explainNoPath(target, err)
	}
	path := chosen.Path
	e := Explanation{path.Local.NID(), path.Next.NID(), path.Dst.NID(), 1, chosen.Reasons}
	if path.Route != nil {
		e.Distance += max(1, path.Route.Spec().Hops)
	}
	return e, nil
}
