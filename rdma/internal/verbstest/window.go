package verbstest

import "github.com/lnetgo/lnetgo/rdma/internal/verbs"

type window struct {
	qp     *qp
	bytes  []byte
	region *region
	lkey   uint32
	key    uint32
	busy   bool // from the posting of OpGrant to the completion of OpRevoke
	open   bool
	pinned int // bytes
}

func (q *qp) NewWindow() (verbs.Window, error) {
	defer q.fabric.lock()()
	if err := q.usable(); err != nil {
		return nil, err
	}
	w := &window{qp: q}
	q.windows = append(q.windows, w)
	if q.stack.host.pinning {
		return pinningWindow{w}, nil
	}
	return w, nil
}

func (w *window) Aim(b []byte, key uint32) (verbs.Remote, error) {
	f := w.qp.fabric
	f.mu.Lock()
	defer f.mu.Unlock()
	if w.busy || len(b) == 0 {
		f.mistake(Misuse, "a window is aimed at nothing, or before it has closed")
		return verbs.Remote{}, verbs.ErrBadRequest
	}
	w.bytes, w.lkey, w.key = b, key, f.nextSerial()
	return verbs.Remote{Addr: address(b), Key: w.key}, nil
}

func (w *window) enter(q *qp, op verbs.Op) {
	if w.qp != q || w.busy != (op == verbs.OpRevoke) {
		q.fabric.mistake(Misuse, "a window is opened twice, closed twice, or another queue pair's")
	}
	w.busy = true
}

func (w *window) execute(op verbs.Op) verbs.Status {
	s := w.qp.stack
	if op == verbs.OpGrant {
		if w.region = w.qp.use(w.bytes, w.lkey); w.region == nil {
			return verbs.WindowBind
		}
		w.open = true
		s.host.stats.OpenWindows++
	} else if w.open {
		w.open = false
		w.region.release()
		s.host.stats.OpenWindows--
		s.host.stats.Locked -= w.pinned
	}
	return verbs.Success
}

type pinningWindow struct{ *window }

func (w pinningWindow) Aim(b []byte, key uint32) (verbs.Remote, error) {
	remote, err := w.window.Aim(b, key)
	w.qp.fabric.mu.Lock()
	defer w.qp.fabric.mu.Unlock()
	if err == nil {
		err = w.qp.stack.host.pin(len(b))
	}
	if err == nil {
		w.busy, w.pinned = true, len(b)
		_ = w.execute(verbs.OpGrant)
	}
	return remote, err
}

func (w pinningWindow) Unpin() error {
	w.qp.fabric.mu.Lock()
	defer w.qp.fabric.mu.Unlock()
	w.busy = false
	_ = w.execute(verbs.OpRevoke)
	return nil
}
