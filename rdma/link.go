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
	port, netdev reading
	deviceGone   bool
	started      bool // Info.Down is settled, and changes are reported
	// failure is what messages get while the link is down, and otherwise nil.
	failure *failure
}

// A reading is a state that is asked for once and then follows events.
type reading struct{ known, down bool }

func (r *reading) set(up bool) { r.known, r.down = true, !up }

// setFirst yields to an event, which is newer.
func (r *reading) setFirst(up bool) {
	if !r.known {
		r.set(up)
	}
}

func (n *ni) watchLink(port int) error {
	n.onClose = append(n.onClose, n.device.Watch(func(e verbs.Event) {
		n.changeLink(func(l *link) {
			switch {
			case e.Kind == verbs.DeviceFatal || e.Kind == verbs.DeviceRemoved:
				l.deviceGone = true
			case e.Port == port:
				l.port.set(e.Kind == verbs.PortUp)
			}
		})
	}))
	portUp, err := n.device.PortActive(port)
	if err != nil {
		return err
	}
	netdevUp := true
	if n.driver.openStack == nil {
		netdev, err := n.driver.links.Watch(n.local.NID.Addr(), func(up bool) {
			n.changeLink(func(l *link) { l.netdev.set(up) })
		})
		switch {
		case err == nil:
			n.onClose = append(n.onClose, netdev.Close)
			n.info.Device, netdevUp = netdev.Name, netdev.Up
		case !errors.Is(err, lnd.ErrNoInterface): // the adapter has the address, whatever netlink says
			return err
		}
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	n.link.port.setFirst(portUp)
	n.link.netdev.setFirst(netdevUp)
	n.link.started, n.link.failure = true, n.linkFailure()
	n.info.Down = n.link.failure != nil
	return nil
}

func (n *ni) linkFailure() *failure {
	switch l := &n.link; {
	case l.deviceGone:
		return failed(lnd.LocalDropped, lnd.StageTransfer, fmt.Errorf("%s: %w", n.info.Device, ErrDeviceGone), deviceGoneCure)
	case l.port.down || l.netdev.down:
		return failed(lnd.LocalDropped, lnd.StageRoute, fmt.Errorf("%s: %w", n.info.Device, ErrPortDown),
			"check the cable, `ip link` and, on InfiniBand, the subnet manager")
	}
	return nil
}

func (n *ni) changeLink(change func(*link)) {
	n.mu.Lock()
	defer n.mu.Unlock()
	change(&n.link)
	if !n.link.started || n.closed {
		return
	}
	f, wasUp := n.linkFailure(), n.link.failure == nil
	n.link.failure = f
	switch {
	case f == nil && !wasUp:
		n.notifier.post(func() { n.handler.LinkChanged(true) })
	case f != nil && wasUp:
		cutOff := maps.Clone(n.peers)
		n.notifier.post(func() {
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
