package verbs

import "fmt"

// QPConfig sizes a queue pair, within the limits of DeviceInfo.
type QPConfig struct {
	CQ     CQ  // of the same device; takes send and receive completions
	Sends  int // outstanding Send requests; each takes one slot, whatever its Op
	Recvs  int // outstanding Recv requests
	Inline int // longest inline Send
}

// A QP is a reliable connected queue pair. It belongs to its Conn.
//
// Each queue runs and completes in order. A request's buffer and slot are the
// device's until its completion is polled or, for an unsignalled one, that of a
// later request of the same queue. So the caller must signal one before the
// queue fills. A request that fails completes even if unsignalled, and puts the
// queue pair in the error state. There every outstanding or later request is
// flushed; but whether unsignalled ones then give a completion, and how soon
// later ones do, depends on the device. Conn.Close needs none of them.
type QP interface {
	// Number is what Completion.QP holds. It can be reused after Conn.Close.
	Number() uint32

	// PostSend queues the whole batch and rings the doorbell once, or queues
	// nothing and fails: ErrQueueFull, ErrBadRequest, ErrClosed. (After any other
	// error the connection is beyond use.) It keeps no reference to the slice. It
	// never waits for the peer, but Soft-RoCE transmits in the calling thread.
	PostSend(batch []Send) error

	// PostRecv queues receive buffers, likewise all or none.
	PostRecv(batch []Recv) error

	// NewWindow makes a closed window that lives until Conn.Close. It is slow,
	// so keep windows in a free list: one for each transfer in flight.
	NewWindow() (Window, error)

	// Fail moves the queue pair to the error state without telling the peer.
	Fail() error
}

// A Window lets the peer of one queue pair write to one buffer for the length
// of one transfer, under a fresh key. One goroutine uses it at a time:
//
//	remote, err := w.Aim(sink, region.Key())
//	qp.PostSend({Op: OpGrant, Window: w}, {Op: OpSend, Data: message with remote})
//	... the peer writes, and says that it is done ...
//	qp.PostSend({Op: OpRevoke, Window: w, Signal: true})
//	... on that request's success the sink is the caller's and w is free ...
//
// If the revocation fails or is flushed, the sink is safe after Conn.Close.
// Where the device has type 2 memory windows, this makes no system call of its
// own; elsewhere it registers and deregisters the buffer.
type Window interface {
	// Aim chooses the buffer, a non-empty part of the Region with that key, and
	// returns what the peer will need. An OpGrant opens it, and must be followed
	// by a completed OpRevoke before the next Aim. If no OpGrant was posted, Aim
	// may simply be called again. It may fail with ErrMemlock.
	Aim(b []byte, key uint32) (Remote, error)
}

// A PinningWindow is a Window that registers its buffer, which then counts against
// the limit on locked memory a second time. Aim opens it, so it needs no OpGrant.
type PinningWindow interface {
	Window
	// Unpin closes it at once, in place of an OpRevoke.
	Unpin() error
}

// Op is the kind of a Send.
type Op uint8

// The kinds of Send, with the fields that each uses beside ID and Signal.
const (
	OpSend   Op = iota // Data, Key, Inline: into the peer's next receive buffer
	OpWrite            // Data, Key, Inline, Remote: RDMA WRITE
	OpGrant            // Window: open it, before any later request runs
	OpRevoke           // Window: close it
)

// A Send is a request on the send queue.
type Send struct {
	ID     uint64 // comes back in the Completion
	Op     Op
	Signal bool // give a completion on success too
	// Inline copies Data, of at most QPConfig.Inline bytes, during PostSend.
	// It can then be any memory, and Key is ignored.
	Inline bool
	Key    uint32 // of the Region that holds Data
	Data   []byte // may be empty; under 2 GiB
	Remote Remote
	Window Window
}

// A Recv is a buffer for one incoming OpSend.
type Recv struct {
	ID   uint64
	Key  uint32 // of the Region that holds Data
	Data []byte // not empty
}

// A Completion ends a request. It does not say of which kind: put that in the ID.
type Completion struct {
	ID     uint64
	QP     uint32 // QP.Number
	Bytes  uint32 // length of the message, for a successful Recv
	Status Status
	Vendor uint8 // the device's own code for a failure, for bug reports
}

// Err returns nil for a success, and otherwise an error that wraps the Status.
func (c Completion) Err() error {
	switch {
	case c.Status == Success:
		return nil
	case c.Vendor != 0:
		return fmt.Errorf("%w (vendor syndrome %#02x)", c.Status, c.Vendor)
	}
	return c.Status
}

// A CQ is a completion queue. One goroutine at a time runs this loop:
//
//	for {
//		n, err := cq.Poll(batch)
//		if n == 0 && err == nil {
//			cq.Arm()
//			if n, err = cq.Poll(batch); n == 0 && err == nil {
//				err = cq.Wait()
//			}
//		}
//		...
//	}
//
// All three fail for good with ErrClosed, ErrOverrun or ErrDeviceGone.
type CQ interface {
	// Poll fills the start of batch and never blocks or makes a system call.
	Poll(batch []Completion) (n int, err error)
	// Arm asks for one wake-up, at the next completion to be added.
	Arm() error
	// Wait parks the goroutine, holding no thread, until that wake-up or Wake.
	// It can also return early for no reason.
	Wait() error
	// Wake makes the current Wait return, or else the next one.
	Wake()
	// Close ends Wait. Close the Conns that use the queue first.
	Close() error
}

// Status is the outcome of a request. The numbers are those of ibv_wc_status.
type Status uint8

// The outcomes that a reliable queue pair can give.
const (
	Success              Status = 0
	LocalLength          Status = 1
	LocalOperation       Status = 2
	LocalProtection      Status = 4
	Flushed              Status = 5
	WindowBind           Status = 6
	BadResponse          Status = 7
	LocalAccess          Status = 8
	RemoteInvalidRequest Status = 9
	RemoteAccess         Status = 10
	RemoteOperation      Status = 11
	RetriesExceeded      Status = 12
	ReceiverNotReady     Status = 13
	RemoteAborted        Status = 16
	GeneralError         Status = 21
	UnexpectedCompletion Status = 255 // ours: it matches no request, so ID is 0 and QP may be unknown
)

var statusText = map[Status]string{
	Success:              "success",
	LocalLength:          "local length error: the message does not fit its buffer",
	LocalOperation:       "local operation error: the adapter refused the queue entry",
	LocalProtection:      "local protection error: the buffer is not registered under that key",
	Flushed:              "flushed: the queue pair is in the error state",
	WindowBind:           "memory window could not be bound",
	BadResponse:          "bad response from the peer's adapter",
	LocalAccess:          "local access error",
	RemoteInvalidRequest: "the peer's adapter found the request invalid or too long",
	RemoteAccess:         "remote access error: the peer does not allow that write",
	RemoteOperation:      "the peer's adapter could not complete the operation",
	RetriesExceeded:      "transport retries exceeded: the peer or the link is down",
	ReceiverNotReady:     "receiver-not-ready retries exceeded: the peer has no buffer posted",
	RemoteAborted:        "the peer aborted the operation",
	GeneralError:         "general adapter error",
	UnexpectedCompletion: "completion for an unknown queue or request",
}

// Error says the status in words.
func (s Status) Error() string {
	if text, ok := statusText[s]; ok {
		return text
	}
	return fmt.Sprintf("completion status %d", uint8(s))
}
