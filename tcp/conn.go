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

// A conn is one TCP connection of a session. Its reader closes the socket only after
// the session has ended and the writers have left, so others may use the socket
// until the session ends.
type conn struct {
	session  *session
	socket   *sock.Socket
	kind     sockwire.ConnType // as this end sees it
	accepted bool              // the peer dialled it
	remote   netip.Addr
	// alias is the NID that the listener gave us in place of the one in our HELLO, as
	// it does behind NAT.
	alias wire.NID

	inFormat, outFormat sockwire.Format

	output
	input
	watched connWatch
}

// newConn returns the connection of a finished handshake, given the peer's HELLO.
func newConn(s *session, socket *sock.Socket, remote netip.Addr, hello *sockwire.Hello) *conn {
	socket.Tune()
	_ = socket.SetDeadline(time.Time{}) // A failed socket shows at the first read.
	c := &conn{
		session: s, socket: socket, remote: remote, kind: hello.Type.Invert(),
		inFormat: hello.Format(), outFormat: sockwire.Format{Version: hello.Version},
	}
	c.trySend = func(uintptr) bool { return c.sendOnce() }
	c.tryReceive = func(uintptr) bool { return c.receiveOnce(sock.Quick) }
	c.wakeReader = make(chan struct{}, 1)
	return c
}

func (c *conn) frameSize(tx *lnd.Tx) int {
	return c.outFormat.HeaderSize() + int(tx.Header.PayloadLength)
}

// longAgo is a deadline that wakes whoever waits on a socket.
var longAgo = time.Unix(1, 0)

// scratchSize bounds one read of small frames, and the small frames of one write.
const scratchSize = 256 << 10

// scratch is the memory of one read or write. A connection borrows it only while it
// has data to process, so an idle one holds none.
type scratch struct {
	bytes  []byte
	vector sock.Vector
}

var scratchPool = sync.Pool{New: func() any { return &scratch{bytes: make([]byte, scratchSize)} }}
