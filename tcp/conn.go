package tcp

import (
	"net/netip"
	"sync"
	"time"

	"github.com/lnetgo/lnetgo/internal/sockwire"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/tcp/internal/sock"
	"github.com/lnetgo/lnetgo/wire"
)

// A conn is one TCP connection of a session. Its reader closes the socket, once
// the session has settled, so others may use it while the session has not ended.
type conn struct {
	session  *session
	socket   *sock.Socket
	kind     sockwire.ConnType // as this end sees it
	accepted bool              // and not dialled
	remote   netip.Addr
	// alias is our NID as a listener that did not believe our HELLO sees it.
	alias wire.NID

	inFormat, outFormat sockwire.Format

	output
	input
	watched connWatch
}

// newConn is for a handshake in which the peer said hello.
func newConn(s *session, socket *sock.Socket, remote netip.Addr, hello *sockwire.Hello) *conn {
	socket.Tune()
	_ = socket.SetDeadline(time.Time{}) // a failed socket shows at the first read
	c := &conn{
		session: s, socket: socket, remote: remote, kind: hello.Type.Invert(),
		inFormat: hello.Format(), outFormat: sockwire.Format{Version: hello.Version},
	}
	c.trySend = func(uintptr) bool { return c.sendOnce() }
	c.tryReceive = func(uintptr) bool { return c.receiveOnce(sock.Quick) }
	c.wakeReader = make(chan struct{}, 1)
	c.rx = &rx{conn: c}
	return c
}

func (c *conn) frameSize(tx *lnd.Tx) int {
	return c.outFormat.HeaderSize() + int(tx.Header.PayloadLength)
}

// longAgo is a deadline that wakes whoever waits on a socket.
var longAgo = time.Unix(1, 0)

// scratchSize bounds one read of small frames, and the small frames of one write.
const scratchSize = 256 << 10

// scratch is the memory of one read or write. Connections borrow it only while
// they have data in hand, so idle ones hold none.
type scratch struct {
	bytes  []byte
	vector sock.Vector
}

var scratchPool = sync.Pool{New: func() any { return &scratch{bytes: make([]byte, scratchSize)} }}
