//go:build linux && (amd64 || arm64)

package mlx5test

import (
	"slices"
	"syscall"

	"github.com/lnetgo/lnetgo/rdma/internal/abi"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

func privateData(p *abi.ConnParam) []byte { return p.PrivateData[:p.PrivateDataLen] }

// handshake runs the commands that send a message to the peer's connection manager.
func (id *cmID) handshake(command uint32, body []byte) error {
	switch accept := read[abi.CMAcceptReq](body); {
	case command == abi.CMConnect && id.state == routeResolved:
		id.request(read[abi.CMConnectReq](body).ConnParam)

	case command == abi.CMAccept && accept.ConnParam.Valid != 0 && id.state == requestReceived:
		id.uid, id.param, id.state = accept.UID, accept.ConnParam, replySent
		if id.hears() && id.peer.move(requestSent, replyReceived) == nil {
			id.peer.post(abi.CMEventConnectResponse, 0, privateData(&id.param))
		} else {
			id.end(abi.CMEventUnreachable, -int32(syscall.ETIMEDOUT), nil)
		}

	case command == abi.CMAccept && accept.ConnParam.Valid == 0 && id.state == replyReceived:
		if id.state = established; id.hears() && !id.peer.file.host.LoseConfirmations {
			_ = id.peer.establish()
		}

	case command == abi.CMNotify:
		return id.establish()

	case command == abi.CMReject && id.state == requestReceived:
		req := read[abi.CMRejectReq](body)
		id.reject(verbs.ReasonConsumer, req.PrivateData[:req.PrivateDataLen])

	case command == abi.CMDisconnect:
		if id.state == established {
			id.hangUp()
			id.post(abi.CMEventDisconnected, 0, nil)
		}

	default:
		return syscall.EINVAL
	}
	return nil
}

func (id *cmID) hears() bool { return id.file.host.reaches(id.peer.file.host) }

func (id *cmID) request(p abi.ConnParam) {
	id.param, id.retries, id.state = p, p.RetryCount, requestSent
	to := id.file.host.hostAt(id.remote.Addr())
	if !id.file.host.reaches(to) {
		id.end(abi.CMEventUnreachable, -int32(syscall.ETIMEDOUT), nil)
		return
	}
	i := slices.IndexFunc(to.ids, func(l *cmID) bool { return l.state == listening && l.local == id.remote })
	if i < 0 {
		id.end(abi.CMEventRejected, verbs.ReasonNoListener, nil)
		return
	}
	listener := to.ids[i]
	child := listener.file.newID(0)
	child.state, child.local, child.remote, child.retries, child.tos = requestReceived, id.remote, id.local, id.retries, id.tos
	child.peer, id.peer = id, child
	listener.postFor(child, abi.CMEventConnectRequest, 0, privateData(&p))
}

func (id *cmID) establish() error {
	if err := id.move(replySent, established); err != nil {
		return err
	}
	id.post(abi.CMEventEstablished, 0, nil)
	return nil
}

func (id *cmID) end(event uint32, status int32, data []byte) {
	if id.state != ended {
		id.state = ended
		id.post(event, status, data)
	}
}

func (id *cmID) reject(reason int32, data []byte) {
	if id.state = ended; !id.hears() {
		return
	}
	if id.peer.state == established && !id.file.host.removed {
		id.file.host.fault("a reject reaches an established connection, which crashes Lustre 2.15")
	}
	id.peer.end(abi.CMEventRejected, reason, data)
}

// hangUp tells the peer in the way that the state allows.
func (id *cmID) hangUp() {
	switch id.state {
	case requestSent:
		id.reject(verbs.ReasonTimeout, nil)
	case requestReceived, replySent, replyReceived:
		id.reject(verbs.ReasonConsumer, nil)
	case established:
		if id.hears() {
			id.peer.end(abi.CMEventDisconnected, 0, nil)
		}
	}
	id.state = ended
}

// destroy also takes the requests that a listener has not yet delivered.
func (id *cmID) destroy() {
	f := id.file
	id.hangUp()
	delete(f.ids, id.number)
	f.host.ids = slices.DeleteFunc(f.host.ids, func(other *cmID) bool { return other == id })
	var orphans []*cmID
	f.events = slices.DeleteFunc(f.events, func(e pendingEvent) bool {
		if child := f.ids[e.ID]; e.owner == id && e.Event == abi.CMEventConnectRequest && child != nil {
			orphans = append(orphans, child)
		}
		return e.owner == id
	})
	for _, child := range orphans {
		child.destroy()
	}
}
