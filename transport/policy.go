package transport

import (
	"github.com/lnetgo/lnetgo/selector"
	"github.com/lnetgo/lnetgo/wire"
)

// Policy is a user-defined selection policy (UDSP). Its kind follows from the
// patterns that are set:
//
//	Src            ranks local networks or interfaces by Priority
//	Dst            ranks peer networks or interfaces by Priority
//	Src and Dst    those local interfaces prefer those peer interfaces
//	Dst and Router those destinations prefer those gateways
//
// Priority 0 is best, and no priority is worst. Where several policies rank one
// thing the first in the list wins, while preferences add up. Health outranks
// them all.
type Policy struct {
	Src, Dst, Router wire.Pattern
	Priority         uint32
}

// AddPolicy inserts a selection policy at index, or at the end for -1.
func (n *Node) AddPolicy(p Policy, index int) error {
	if err := n.checkRunning(); err != nil {
		return err
	}
	if err := n.selector.AddPolicy(selector.Policy(p), index); err != nil {
		return invalid("%w", err)
	}
	return nil
}

// RemovePolicy removes the policy at index.
func (n *Node) RemovePolicy(index int) error {
	if err := n.checkRunning(); err != nil {
		return err
	}
	if err := n.selector.RemovePolicy(index); err != nil {
		return invalid("%w", err)
	}
	return nil
}

// Policies returns the policies in order.
func (n *Node) Policies() []Policy {
	return convert(n.selector.Policies(), func(p selector.Policy) Policy { return Policy(p) })
}

func convert[From, To any](from []From, f func(From) To) (to []To) {
	for _, item := range from {
		to = append(to, f(item))
	}
	return to
}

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
	if n.peers.IsSelf(id) {
		return Explanation{target, target, target, 0, []string{"the NID is this node's own"}}, nil
	}
	s := n.lockControl()
	defer s.unlockAside()
	p, err := s.remember(id)
	if err != nil {
		return Explanation{}, err
	}
	chosen, err := n.selector.Explain(&selector.Request{Dst: p.Cell})
	if err != nil {
		return Explanation{Reasons: chosen.Reasons}, n.peers.ExplainNoPath(target, err)
	}
	path := chosen.Path
	e := Explanation{path.Local.NID(), path.Next.NID(), path.Dst.NID(), 1, chosen.Reasons}
	if path.Route != nil {
		e.Distance += max(1, path.Route.Spec().Hops)
	}
	return e, nil
}
