//go:build linux && (amd64 || arm64)

package mlx5test

import (
	"net/netip"
	"os"
	"slices"
	"sync"
	"syscall"

	"github.com/lnetgo/lnetgo/rdma/internal/abi"
	"github.com/lnetgo/lnetgo/rdma/internal/kernel"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

// A cmFile is an open rdma_cm node.
type cmFile struct {
	host   *Host
	ids    map[uint32]*cmID
	events []pendingEvent
	news   *sync.Cond
	closed bool
}

type pendingEvent struct {
	owner *cmID
	abi.CMEventResp
}

type cmState int

const (
	idle cmState = iota
	listening
	addrResolved
	routeResolved
	requestSent
	requestReceived
	replySent
	replyReceived
	established
	ended
)

type cmID struct {
	file          *cmFile
	number        uint32
	uid           uint64
	state         cmState
	local, remote netip.AddrPort
	ownsPort      bool
	sharesPort    bool
	tos           uint8
	peer          *cmID
	param         abi.ConnParam // what it sent
	retries       uint8         // the requester's choice
}

// OpenCM implements kernel.Kernel.
func (h *Host) OpenCM() (kernel.CM, error) {
	return &cmFile{host: h, ids: map[uint32]*cmID{}, news: sync.NewCond(&h.mu)}, nil
}

// Endpoints implements kernel.Kernel.
func (h *Host) Endpoints(kernel.Device) (all []verbs.Endpoint, _ error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, id := range h.ids {
		if id.local.IsValid() {
			all = append(all, verbs.Endpoint{Local: id.local, Remote: id.remote, Listening: id.state == listening, PID: os.Getpid()})
		}
	}
	return all, nil
}

func (f *cmFile) Close() error {
	f.host.mu.Lock()
	defer f.host.mu.Unlock()
	for _, id := range f.ids {
		id.destroy()
	}
	f.closed = true
	f.news.Broadcast()
	return nil
}

func respond[T any](addr uint64, v T) { reply(thisProcess{}.Memory(addr, abi.Size[T]()), v) }

func (f *cmFile) Await(b []byte) error {
	f.host.mu.Lock()
	defer f.host.mu.Unlock()
	for len(f.events) == 0 && !f.closed {
		f.news.Wait()
	}
	if f.closed {
		return verbs.ErrClosed
	}
	respond(read[uint64](b[abi.Size[abi.CMHeader]():]), f.events[0].CMEventResp)
	f.events = f.events[1:]
	return nil
}

func (f *cmFile) newID(uid uint64) *cmID {
	id := &cmID{file: f, uid: uid}
	for f.ids[id.number] != nil { // numbers are reused at once
		id.number++
	}
	f.ids[id.number], f.host.ids = id, append(f.host.ids, id)
	return id
}

// post queues an event of the id, unless it has no uid yet.
func (id *cmID) post(event uint32, status int32, data []byte) { id.postFor(id, event, status, data) }

func (id *cmID) postFor(subject *cmID, event uint32, status int32, data []byte) {
	e := abi.CMEventResp{UID: id.uid, ID: subject.number, Event: event, Status: status}
	e.Param.PrivateDataLen = uint8(copy(e.Param.PrivateData[:], data))
	if id.uid != 0 {
		id.file.events = append(id.file.events, pendingEvent{id, e})
		id.file.news.Broadcast()
	}
}

func (f *cmFile) Write(b []byte) error {
	f.host.mu.Lock()
	defer f.host.mu.Unlock()
	header, body := read[abi.CMHeader](b), b[abi.Size[abi.CMHeader]():]
	if f.closed {
		return verbs.ErrClosed
	}
	var number uint32
	switch header.Cmd {
	case abi.CMCreateID:
		req := read[abi.CMCreateIDReq](body)
		respond(req.Response, f.newID(req.UID).number)
		return nil
	case abi.CMDestroyID, abi.CMQueryRoute, abi.CMInitQPAttr, abi.CMSetOption:
		number = read[abi.CMQueryReq](body).ID
	case abi.CMBindIP:
		number = read[abi.CMBindReq](body).ID
	case abi.CMResolveIP:
		number = read[abi.CMResolveReq](body).ID
	case abi.CMConnect:
		number = read[abi.CMConnectReq](body).ID
	case abi.CMAccept:
		number = read[abi.CMAcceptReq](body).ID
	default:
		number = read[uint32](body)
	}
	id := f.ids[number]
	if id == nil {
		f.host.fault("rdma_cm command %d for id %d, which does not exist", header.Cmd, number)
		return syscall.ENOENT
	}
	return id.command(header.Cmd, body)
}

func (id *cmID) command(command uint32, body []byte) error {
	switch command {
	case abi.CMDestroyID:
		id.destroy()
	case abi.CMSetOption:
		req := read[abi.CMOptionReq](body)
		switch value := (thisProcess{}).Memory(req.Optval, 1)[0]; {
		case req.Optname == abi.OptionTOS && req.Optlen == 1:
			id.tos = value
		case req.Optname == abi.OptionReuseAddr && req.Optlen == 4:
			id.sharesPort = value != 0
		default:
			return syscall.EINVAL
		}
	case abi.CMBindIP:
		req := read[abi.CMBindReq](body)
		return id.bind(req.Addr.AddrPort())
	case abi.CMListen:
		return id.move(idle, listening)
	case abi.CMResolveIP:
		req := read[abi.CMResolveReq](body)
		return id.resolve(req.DstAddr.AddrPort())
	case abi.CMResolveRoute:
		if errno := id.file.host.routeError; errno != 0 {
			id.post(abi.CMEventRouteError, -int32(errno), nil)
			return nil
		}
		if err := id.move(addrResolved, routeResolved); err != nil {
			return err
		}
		id.post(abi.CMEventRouteResolved, 0, nil)
	case abi.CMQueryRoute:
		h, addr := id.file.host, read[uint64](body)
		route := read[abi.CMRouteResp](thisProcess{}.Memory(addr, abi.Size[abi.CMRouteResp]()))
		route.NodeGUID, route.PortNum, route.SrcAddr, route.DstAddr = h.guid(), 1, abi.NewSockaddr(id.local), abi.NewSockaddr(id.remote)
		if h.Generation == Current {
			route.IbdevIndex = uint32(h.lid)
		}
		respond(addr, route)
	case abi.CMInitQPAttr:
		req := read[abi.CMQueryReq](body)
		attr, err := id.qpAttr(req.QPState)
		respond(req.Response, attr)
		return err
	default:
		return id.handshake(command, body)
	}
	return nil
}

func (id *cmID) move(from, to cmState) error {
	if id.state != from {
		return syscall.EINVAL
	}
	id.state = to
	return nil
}

func (id *cmID) bind(local netip.AddrPort) error {
	h := id.file.host
	if local.Addr().IsUnspecified() {
		local = netip.AddrPortFrom(h.addrs[0], local.Port())
	}
	taken := func(other *cmID) bool {
		return other.ownsPort && other.local == local && (!other.sharesPort || !id.sharesPort)
	}
	switch {
	case id.ownsPort:
		return syscall.EINVAL
	case h.hostAt(local.Addr()) != h:
		return syscall.EADDRNOTAVAIL
	case local.Port() == 0:
		for local.Port() < 1024 || slices.ContainsFunc(h.ids, taken) {
			h.lastPort++
			local = netip.AddrPortFrom(local.Addr(), h.lastPort)
		}
	case local.Port() < 1024 && h.Unprivileged:
		return syscall.EACCES
	case slices.ContainsFunc(h.ids, taken):
		return syscall.EADDRINUSE
	}
	id.local, id.ownsPort = local, true
	return nil
}

func (id *cmID) resolve(remote netip.AddrPort) error {
	h := id.file.host
	if !id.ownsPort {
		if err := id.bind(netip.AddrPortFrom(h.addrs[0], 0)); err != nil {
			return err
		}
	}
	if id.remote = remote; !h.reaches(h.hostAt(remote.Addr())) {
		id.post(abi.CMEventAddrError, -int32(syscall.ETIMEDOUT), nil)
		return nil
	}
	id.post(abi.CMEventAddrResolved, 0, nil)
	return id.move(idle, addrResolved)
}

// qpAttr offers reads and atomics, as the kernel does to a peer that asks.
func (id *cmID) qpAttr(state uint32) (abi.QPAttr, error) {
	const writeReadAtomic = 0xe
	a := abi.QPAttr{QPState: state, QPAttrMask: maskInit, PortNum: 1}
	if state == abi.StateInit && id.state == routeResolved {
		return a, nil
	}
	if id.state < requestReceived || id.state == ended {
		return a, syscall.EINVAL
	}
	switch peer := id.peer; state {
	case abi.StateInit:
		a.QPAccessFlags = writeReadAtomic
	case abi.StateRTR:
		a.QPAttrMask, a.PathMTU, a.DestQPNum, a.RQPSN = maskRTR, 5, peer.param.QPNum, uint32(id.local.Port())
		a.AHAttr = abi.AHAttr{PortNum: 1, IsGlobal: 1, Dgid: id.remote.Addr().As16(), HopLimit: 64, TrafficClass: id.tos}
		if id.file.host.InfiniBand {
			a.AHAttr = abi.AHAttr{PortNum: 1, Dlid: peer.file.host.lid}
		}
	case abi.StateRTS:
		a.QPAttrMask, a.SQPSN, a.Timeout = maskRTS, uint32(id.remote.Port()), 19
		a.RetryCnt, a.RNRRetry = id.retries, peer.param.RNRRetryCount
	}
	return a, nil
}
