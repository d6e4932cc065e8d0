//go:build linux && (amd64 || arm64)

package host

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"sync"

	"github.com/lnetgo/lnetgo/rdma/internal/abi"
	"github.com/lnetgo/lnetgo/rdma/internal/provider"
	"github.com/lnetgo/lnetgo/rdma/internal/uverbs"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

// A qp adds states and windows to a provider's rings.
type qp struct {
	provider.QP
	device *device
	cq     *cq

	mu      sync.Mutex
	closed  bool
	windows []uint32 // handles of the adapter's windows

	// These serve a registeringQP.
	registered []*registeredWindow
	sendMu     sync.Mutex
	rewritten  []verbs.Send
}

func (d *device) newQP(config verbs.QPConfig, tag uint64) (*qp, error) {
	c, ok := config.CQ.(*cq)
	if !ok || c.device != d {
		return nil, fmt.Errorf("%w: the completion queue is not one of %s", verbs.ErrBadRequest, d.entry.Name)
	}
	err := cmp.Or(
		checkRange("sends", config.Sends, 1, d.limits.MaxSends),
		checkRange("receives", config.Recvs, 1, d.limits.MaxRecvs),
		checkRange("inline bytes", config.Inline, 0, d.limits.MaxInline),
	)
	if err != nil {
		return nil, err
	}
	if err := c.use(+1); err != nil {
		return nil, err
	}
	q, spec := &qp{device: d, cq: c}, qpSpec(config, tag)
	err = d.pin(d.provider.QPBytes(spec), func() (err error) {
		q.QP, err = c.ring.NewQP(spec)
		return err
	})
	if err != nil {
		_ = c.use(-1)
		return nil, err
	}
	return q, nil
}

func qpSpec(config verbs.QPConfig, tag uint64) uverbs.QPSpec {
	return uverbs.QPSpec{Sends: uint32(config.Sends), Recvs: uint32(config.Recvs), Inline: uint32(config.Inline), Tag: tag}
}

// asVerbsQP returns the verbs.QP that suits the device.
func (q *qp) asVerbsQP() verbs.QP {
	if q.device.limits.Windows {
		return q
	}
	return registeringQP{q}
}

func (q *qp) modify(a *abi.QPAttr) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.closed {
		return verbs.ErrClosed
	}
	return q.device.x.ModifyQP(q.Handle(), a)
}

func (q *qp) Fail() error {
	return q.modify(&abi.QPAttr{QPAttrMask: abi.MaskState, QPState: abi.StateError})
}

func (q *qp) NewWindow() (verbs.Window, error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.closed {
		return nil, verbs.ErrClosed
	}
	mw, err := q.device.x.AllocWindow()
	if err != nil {
		return nil, err
	}
	q.windows = append(q.windows, mw.Handle)
	return &provider.Window{QP: q.QP, Key: mw.Rkey}, nil
}

// close destroys the windows first: a bound one holds on to its queue pair.
func (q *qp) close() (err error) {
	q.mu.Lock()
	q.closed = true
	q.mu.Unlock()
	for _, handle := range q.windows {
		err = errors.Join(err, q.device.x.FreeWindow(handle))
	}
	for _, w := range q.registered {
		err = errors.Join(err, w.release(true))
	}
	return errors.Join(err, q.Close(), q.cq.use(-1))
}

// A registeringQP is a queue pair of a device without usable windows. Each
// transfer gets a registration of its own instead. Where a grant or a revocation
// must complete in its turn, an empty write stands in for it: that needs no key,
// and the peer's program never learns of it.
type registeringQP struct{ *qp }

func (q registeringQP) NewWindow() (verbs.Window, error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.closed {
		return nil, verbs.ErrClosed
	}
	w := &registeredWindow{qp: q.qp}
	q.registered = append(q.registered, w)
	return w, nil
}

func (q registeringQP) PostSend(batch []verbs.Send) error {
	q.sendMu.Lock()
	defer q.sendMu.Unlock()
	q.rewritten = q.rewritten[:0]
	defer func() { clear(q.rewritten) }()
	for _, s := range batch {
		if s.Op == verbs.OpGrant || s.Op == verbs.OpRevoke {
			w, ok := s.Window.(*registeredWindow)
			if !ok || w.qp != q.qp {
				return provider.BadSend(&s)
			}
			if s.Op == verbs.OpRevoke {
				if err := w.release(false); err != nil {
					return err
				}
			}
			if !s.Signal {
				continue
			}
			s = verbs.Send{ID: s.ID, Op: verbs.OpWrite, Signal: true}
		}
		q.rewritten = append(q.rewritten, s)
	}
	return q.QP.PostSend(q.rewritten)
}

type registeredWindow struct {
	qp *qp

	mu     sync.Mutex
	handle uint32
	open   bool
	closed bool
}

func (w *registeredWindow) Aim(b []byte, _ uint32) (verbs.Remote, error) {
	if !provider.ValidBuffer(b) {
		return verbs.Remote{}, provider.BadBuffer(b)
	}
	if err := w.release(false); err != nil {
		return verbs.Remote{}, err
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.closed {
		return verbs.Remote{}, verbs.ErrClosed
	}
	// The peer learns no more of the address than its offset in a page.
	d, addr := w.qp.device, abi.Addr(b)%uint64(os.Getpagesize())
	mr, err := d.register(b, addr, abi.AccessLocalWrite|abi.AccessRemoteWrite)
	if err != nil {
		return verbs.Remote{}, err
	}
	w.handle, w.open = mr.Handle, true
	return verbs.Remote{Addr: addr, Key: mr.Rkey}, nil
}

func (w *registeredWindow) Unpin() error { return w.release(false) }

// release ends the registration, if there is one.
func (w *registeredWindow) release(final bool) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.closed = w.closed || final
	if !w.open {
		return nil
	}
	err := w.qp.device.x.Deregister(w.handle)
	w.open = err != nil
	return err
}
