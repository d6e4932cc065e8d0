package vmtest

import (
	"encoding/json"
	"fmt"
	"net"
	"sync"
	"syscall"

	"github.com/lnetgo/lnetgo/internal/testbed/testproc"
	"github.com/lnetgo/lnetgo/internal/testbed/vmtest/internal/protocol"
)

// statusLost is the exit status of a program whose guest died.
const statusLost = 255

// An agentLink is the host's end of the port to a guest's agent.
type agentLink struct {
	sending  sync.Mutex
	requests *json.Encoder

	mu      sync.Mutex
	lastID  int
	pending map[int]*testproc.Process // nil once the guest is gone
}

func newAgentLink(port net.Conn) *agentLink {
	l := &agentLink{requests: json.NewEncoder(port), pending: make(map[int]*testproc.Process)}
	go l.receive(json.NewDecoder(port))
	return l
}

// call sends a request, whose answer is the returned process's end.
func (l *agentLink) call(name string, r protocol.Request) (*testproc.Process, error) {
	l.mu.Lock()
	if l.pending == nil {
		l.mu.Unlock()
		return nil, fmt.Errorf("%s: the guest has stopped", name)
	}
	l.lastID++
	r.ID = l.lastID
	p := testproc.NewProcess(name, func(sig syscall.Signal) {
		l.send(protocol.Request{ID: r.ID, Signal: new(int(sig))})
	})
	l.pending[r.ID] = p
	l.mu.Unlock()

	l.send(r)
	return p, nil
}

func (l *agentLink) send(r protocol.Request) {
	l.sending.Lock()
	defer l.sending.Unlock()
	_ = l.requests.Encode(r) // receive sees a broken port too, and reports it
}

func (l *agentLink) receive(events *json.Decoder) {
	for {
		var e protocol.Event
		if err := events.Decode(&e); err != nil {
			l.abandon(err)
			return
		}
		l.mu.Lock()
		p := l.pending[e.ID]
		if e.Exit != nil {
			delete(l.pending, e.ID)
		}
		l.mu.Unlock()
		if p == nil {
			continue
		}
		stdout, stderr := p.Writers()
		_, _ = stdout.Write(e.Stdout)
		_, _ = stderr.Write(e.Stderr)
		if e.Exit != nil {
			p.Exited(*e.Exit)
		}
	}
}

func (l *agentLink) abandon(cause error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, p := range l.pending {
		_, stderr := p.Writers()
		_, _ = fmt.Fprintf(stderr, "the guest stopped: %v\n", cause)
		p.Exited(statusLost)
	}
	l.pending = nil
}
