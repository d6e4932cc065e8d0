// Package linkwatch finds the network interface that holds an address, and
// reports when its link goes down or comes back.
//
// A link is up while the interface is enabled, has a carrier and still holds
// the address. Only Linux reports changes.
package linkwatch

import (
	"fmt"
	"net/netip"
	"os"
	"sync"
	"time"

	"github.com/lnetgo/lnetgo/internal/hostnet"
	"github.com/lnetgo/lnetgo/lnd"
)

// retryDelay spaces attempts to list the interfaces, which needs a descriptor.
const retryDelay = 100 * time.Millisecond

// Interface is a network interface at one moment.
type Interface struct {
	Name  string
	Index int
	Up    bool
	// Subnet is the one in which it has the watched address.
	Subnet netip.Prefix
}

// A Watcher serves any number of Links with one socket and one goroutine, which
// exist only while it has any. The zero value is ready.
type Watcher struct {
	mu     sync.Mutex
	links  map[*Link]struct{}
	events *os.File      // nil on a system that reports nothing
	done   chan struct{} // closed when the goroutine that reads events has ended
}

// A Link is the watch on one address.
type Link struct {
	// Interface is as Watch found it, and does not change.
	Interface

	watcher *Watcher
	addr    netip.Addr
	up      bool // guarded by watcher.mu

	mu      sync.Mutex // held during a call of changed
	changed func(up bool)
}

// Watch finds the interface that holds addr, or fails with an error that wraps
// lnd.ErrNoInterface. Until the Link is closed, changed is called with each new
// state, in order and possibly before Watch returns. It must not block.
func (w *Watcher) Watch(addr netip.Addr, changed func(up bool)) (*Link, error) {
	l := &Link{watcher: w, addr: addr.Unmap().WithZone(""), changed: changed}
	if err := w.add(l); err != nil {
		l.Close()
		return nil, err
	}
	return l, nil
}

// add subscribes before it looks, so that no change falls between the two.
func (w *Watcher) add(l *Link) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.links == nil {
		events, err := subscribe()
		if err != nil {
			return fmt.Errorf("watching network interfaces: %w", err)
		}
		w.links = map[*Link]struct{}{}
		if events != nil {
			w.events, w.done = events, make(chan struct{})
			go w.run(events, w.done)
		}
	}
	list, err := hostnet.Interfaces()
	if err != nil {
		return err
	}
	holder, subnet, ok := list.Holding(l.addr)
	if !ok {
		return fmt.Errorf("%w: none on this host has the address %s", lnd.ErrNoInterface, l.addr)
	}
	// Where no change is reported, a link that was called down would stay so.
	l.up = holder.Up || w.events == nil
	l.Interface = Interface{Name: holder.Name, Index: holder.Index, Up: l.up, Subnet: subnet}
	w.links[l] = struct{}{}
	return nil
}

// Close ends the watch, and returns after the last call of its function. It
// must not be called from the function of any Link.
func (l *Link) Close() {
	l.mu.Lock()
	l.changed = nil
	l.mu.Unlock()

	w := l.watcher
	w.mu.Lock()
	delete(w.links, l)
	var events *os.File
	done := w.done
	if len(w.links) == 0 {
		events = w.events
		w.links, w.events, w.done = nil, nil, nil
	}
	w.mu.Unlock()
	if events != nil {
		_ = events.Close() // nothing was written to it
		<-done
	}
}

// run takes each event only as the sign to look again. That way an overrun of
// the socket loses nothing.
func (w *Watcher) run(events *os.File, done chan struct{}) {
	defer close(done)
	for awaitEvents(events) {
		changes, err := w.refresh(done)
		for ; err != nil; changes, err = w.refresh(done) {
			time.Sleep(retryDelay)
		}
		for l, up := range changes {
			l.mu.Lock()
			if l.changed != nil {
				l.changed(up)
			}
			l.mu.Unlock()
		}
	}
}

func (w *Watcher) refresh(done chan struct{}) (map[*Link]bool, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.done != done {
		return nil, nil // this goroutine's last Link has closed
	}
	list, err := hostnet.Interfaces()
	if err != nil {
		return nil, err
	}
	changes := map[*Link]bool{}
	for l := range w.links {
		if now, _, _ := list.Holding(l.addr); now.Up != l.up {
			l.up = now.Up
			changes[l] = now.Up
		}
	}
	return changes, nil
}
