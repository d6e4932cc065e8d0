package transport

// A node has two kinds of lock above those of its parts.
//
// A shard's lock guards the paths to some addresses, and the operations and incoming
// messages that belong with them. A healthy message takes one shard's lock at a time, and
// no other.
//
// The control lock guards package peers, and every message that has had trouble. Its
// holder alone may hold several shards' locks, in any order. That cannot deadlock, since
// whoever else holds a shard's lock waits for neither another shard nor the control lock.
// A message therefore changes shards in one step, and nothing can overtake it on the way.
//
// No backend or callback is called under either: see actions.go.

import (
	"context"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/lnetgo/lnetgo/internal/share"
	"github.com/lnetgo/lnetgo/transport/internal/ops"
	"github.com/lnetgo/lnetgo/transport/internal/paths"
	"github.com/lnetgo/lnetgo/transport/internal/peers"
	"github.com/lnetgo/lnetgo/transport/internal/slots"
	"github.com/lnetgo/lnetgo/transport/internal/wheel"
)

// A shard is the data of some addresses, and their lock.
type shard struct {
	mu            sync.Mutex
	section       section
	heldByControl bool // written under both locks
	listed        bool // the clock will tick it
	used          bool // since its last tick

	paths.Shard
	ops       ops.Table
	receiving slots.Table[rxMessage]
	timers    wheel.Wheel[rxMessage]

	supplies               supplies
	spare                  *message
	messages, mostMessages int // the most since its last tick
	operations             int // callers' PUTs and GETs

	room       ops.Stock
	responses  share.Stock
	forwarding *forwarding // nil until it forwards a message

	firstActions [2]action // spare the section an allocation, which could share a cache line
}

// A section is the time between taking a lock and releasing it: a shard's lock, or the
// control lock with the shards' locks that are taken under it.
type section struct {
	node    *Node
	shard   *shard   // nil for the control section
	held    []*shard // by the control section
	actions []action
}

func (n *Node) allShards() []*shard {
	if shards := n.shards.Load(); shards != nil {
		return *shards
	}
	return nil
}

// nextShard deals out the shards in turn, and makes each when it is first needed. The node
// itself shares the first with its first peer, so that a small client has only one.
func (n *Node) nextShard() *shard {
	number, shards := max(n.addresses-1, 0)%n.maxShards, n.allShards()
	n.addresses++
	if number == len(shards) {
		sh := newShard(number)
		sh.section, sh.Outbox, sh.Serial.Shard = section{node: n, shard: sh, actions: sh.firstActions[:0]}, sh, uint8(number)
		shards = append(slices.Clip(shards), sh)
		n.shards.Store(&shards)
	}
	return shards[number]
}

// shardNamedBy returns the shard that issued an id, or nil. The id may come from a peer.
func (n *Node) shardNamedBy(id uint64) *shard {
	if shards, number := n.allShards(), slots.ShardOf(id); number < len(shards) {
		return shards[number]
	}
	return nil
}

func shardOf(p *peers.Remote) *shard { return p.Address.Shard.Outbox.(*shard) }

func shardOfPath(p *paths.Path) *shard { return p.Shard().Outbox.(*shard) }

func (sh *shard) lock() *section {
	sh.mu.Lock()
	return &sh.section
}

func (n *Node) lockControl() *section {
	n.controlMu.Lock()
	return &n.control
}

func (s *section) isControl() bool { return s.shard == nil }

// escalate exchanges a shard's section for the control section, which holds that shard
// too. Anything may happen in between.
func (s *section) escalate() *section {
	n, sh := s.node, s.shard
	s.unlock()
	s = n.lockControl()
	s.hold(sh)
	return s
}

// hold makes sure that the section has a shard's lock. A shard's own section can have no other.
func (s *section) hold(sh *shard) *shard {
	if s.shard != sh {
		s.holdOther(sh)
	}
	return sh
}

func (s *section) holdOther(sh *shard) {
	if !s.isControl() {
		panic("transport: a shard's section needs another shard")
	}
	if !sh.heldByControl {
		sh.mu.Lock()
		sh.heldByControl = true
		s.held = append(s.held, sh)
	}
}

// yield releases the shards that the control section holds. Their messages may then end,
// unless they are controlled.
func (s *section) yield() {
	for _, sh := range s.held {
		sh.heldByControl = false
		sh.mu.Unlock()
	}
	s.held = s.held[:0]
}

// eachShard visits the shards one after the other, and yields after each.
func (s *section) eachShard(f func(*shard)) {
	for _, sh := range s.node.allShards() {
		f(s.hold(sh))
		s.yield()
	}
}

func (sh *shard) holder() *section {
	if sh.heldByControl {
		return &sh.section.node.control
	}
	return &sh.section
}

// Send implements paths.Outbox.
func (sh *shard) Send(a *paths.Attempt) { sh.holder().later(action{sendMessage, a.Tx.Owner}) }

// Wake implements paths.Outbox.
func (sh *shard) Wake(woken share.Woken) { sh.holder().wake(woken) }

func (s *section) wake(woken share.Woken) {
	if woken.Any() {
		s.wakeEach(woken)
	}
}

func (s *section) wakeEach(woken share.Woken) {
	for woken.Any() {
		switch owner := woken.Next().Owner.(type) {
		case *paths.Path:
			s.later(action{grantCredit, owner})
		case *rxMessage:
			s.later(action{grantBuffer, owner})
		}
	}
}

// use makes sure that the clock ticks the shard.
func (sh *shard) use() {
	if sh.used = true; !sh.listed {
		sh.listed = true
		sh.section.node.enlist(sh)
	}
}

// flush returns what a shard has stocked from the node's pools.
func (s *section) flush(sh *shard, now time.Duration) {
	n := s.node
	n.room.Flush(&sh.room)
	n.responses.Flush(&sh.responses, now)
	if f := sh.forwarding; f != nil {
		n.router.Load().Flush(&f.buffers, now, s.wake)
	}
}

// warn logs once the locks are released, since a log can be slow.
func (s *section) warn(text string, details ...any) { s.log(slog.LevelWarn, text, details...) }

func (s *section) log(level slog.Level, text string, details ...any) {
	if n := s.node; n.logs(level) {
		s.later(action{callBackend, func() { n.log.Log(context.Background(), level, text, details...) }})
	}
}

func (n *Node) logs(level slog.Level) bool { return n.log.Enabled(context.Background(), level) }
