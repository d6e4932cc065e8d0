package rdma

import (
	"errors"
	"fmt"
	"maps"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

// link is what is known of the way out of this host. A port stays active when
// only its VLAN or IPoIB interface goes down, so both are followed.
type link struct {
	port, netdev linkState
	deviceGone   bool
	moving       bool // the interface is changing its adapter
	started      bool // Info.Down is settled, and changes are reported
	// failure is what messages get while the link is down, and otherwise nil.
	failure *failure
}

// A linkState is queried once, and then follows events.
type linkState struct{ known, down bool }

func (s *linkState) set(up bool) { s.known, s.down = true, !up }

// setInitial records the answer to the query, unless a newer event has come.
func (s *linkState) setInitial(up bool) {
	if !s.known {
		s.set(up)
	}
}

// watchNetdev follows the network interface that has the NID's address.
func (n *ni) watchNetdev() error {
	if !n.driver.onHost() {
		return nil
	}
	netdev, err := n.driver.links.Watch(n.local.NID.Addr(), func(up bool) {
		n.changeLink(func(l *link) { l.netdev.set(up) })
		n.suspectMove()
	})
	if errors.Is(err, lnd.ErrNoInterface) {
		return nil // Whether an adapter has the address is for the verbs to say.
	} else if err != nil {
		return err
	}
	n.onClose = append(n.onClose, netdev.Close)
	n.info.Device = netdev.Name
	n.changeLink(func(l *link) { l.netdev.setInitial(netdev.Up) })
	return nil
}

// watchPort follows the adapter's port. Any event may mean that a bond has failed over.
func (n *ni) watchPort(a *adapter) error {
	a.stopWatching = a.device.Watch(func(e verbs.Event) {
		switch {
		case e.Kind == verbs.DeviceFatal || e.Kind == verbs.DeviceRemoved:
			n.changeLink(func(l *link) { l.deviceGone = true })
		case e.Kind != verbs.AddressChanged && e.Port == a.port:
			n.changeLink(func(l *link) { l.port.set(e.Kind == verbs.PortUp) })
		}
		n.suspectMove()
	})
	up, err := a.device.PortActive(a.port)
	n.changeLink(func(l *link) { l.port.setInitial(up) })
	return err
}

// startLink settles Info.Down. Later changes are reported to the handler.
func (n *ni) startLink() {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.link.started, n.link.failure = true, n.linkFailure()
	n.info.Down = n.link.failure != nil
	n.linkDown.Store(n.info.Down)
}

func (n *ni) adapterIsDown() bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.link.deviceGone || n.link.port.down
}

func (n *ni) linkFailure() *failure {
	switch l := &n.link; {
	case l.moving:
		return failed(lnd.LocalDropped, lnd.StageRoute, fmt.Errorf("%s: %w", n.info.Device, errMoving), "")
	case l.deviceGone:
		return failed(lnd.LocalDropped, lnd.StageTransfer, fmt.Errorf("%s: %w", n.info.Device, ErrDeviceGone), deviceGoneCure)
	case l.port.down || l.netdev.down:
		return failed(lnd.LocalDropped, lnd.StageRoute, fmt.Errorf("%s: %w", n.info.Device, ErrPortDown),
			"check the cable, `ip link` and, on InfiniBand, the subnet manager")
	}
	return nil
}

// changeLink applies a change, and tells the handler if the link has gone down or
// come up. Peers are ended only after the handler has heard that it is down.
func (n *ni) changeLink(change func(*link)) {
	n.mu.Lock()
	defer n.mu.Unlock()
	change(&n.link)
	if !n.link.started || n.closed {
		return
	}
	f, wasUp := n.linkFailure(), n.link.failure == nil
	n.link.failure = f
	n.linkDown.Store(f != nil)
	switch {
	case f == nil && !wasUp:
		n.backoffs.Clear()
		n.notifier.Post(func() { n.handler.LinkChanged(true) })
	case f != nil && wasUp:
		cutOff := maps.Clone(n.peers)
		n.notifier.Post(func() {
			n.handler.LinkChanged(false)
			n.mu.Lock()
			defer n.mu.Unlock()
			for nid, p := range cutOff {
				if n.peers[nid] == p {
					n.endPeer(p, f)
				}
			}
		})
	}
}
