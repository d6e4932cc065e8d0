//go:build linux && (amd64 || arm64)

package rdmacm

import (
	"net/netip"
	"time"

	"github.com/lnetgo/lnetgo/rdma/internal/abi"
	"github.com/lnetgo/lnetgo/rdma/internal/kernel"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

// A Channel holds ids and delivers their events. It is safe for concurrent
// use. Failures are the kernel's bare errno, or verbs.ErrClosed.
type Channel struct{ kernel.CM }

// A message is a command with room for its response. Being handed to an
// interface puts it on the heap, where the address of the response holds still.
type message[Body, Response any] struct {
	header   abi.CMHeader
	body     Body
	response Response
}

func newMessage[Body, Response any](command uint32) *message[Body, Response] {
	m := new(message[Body, Response])
	m.header = abi.CMHeader{Cmd: command, In: uint16(abi.Size[Body]()), Out: uint16(abi.Size[Response]())}
	return m
}

func (m *message[Body, Response]) bytes() []byte {
	return abi.Bytes(m)[:abi.Size[abi.CMHeader]()+abi.Size[Body]()]
}

func (m *message[Body, Response]) responseAddr() uint64 { return abi.Addr(abi.Bytes(&m.response)) }

func tell[Body any](c Channel, command uint32, body Body) error {
	m := newMessage[Body, struct{}](command)
	m.body = body
	return c.Write(m.bytes())
}

func ask[Response any](id ID, command, state uint32, initial Response) (Response, error) {
	m := newMessage[abi.CMQueryReq, Response](command)
	m.body, m.response = abi.CMQueryReq{Response: m.responseAddr(), ID: id.number, QPState: state}, initial
	err := id.channel.Write(m.bytes())
	return m.response, err
}

// An Event is news of an id.
type Event struct {
	Tag    uint64 // of the id; for a connection request, of the listener
	ID     ID     // for a connection request, a new id without a tag
	Kind   uint32
	Status int32 // a reject's reason, or else a negated errno
	Data   []byte
}

// Next blocks for an event.
func (c Channel) Next() (Event, error) {
	m := newMessage[abi.Query, abi.CMEventResp](abi.CMGetEvent)
	m.body.Response = m.responseAddr()
	err := c.Await(m.bytes())
	r := &m.response
	return Event{r.UID, ID{c, r.ID}, r.Event, r.Status, r.Param.PrivateData[:r.Param.PrivateDataLen]}, err
}

// An ID is like a socket. Its number is reused at once, so it must not be
// touched after Destroy, and events are told apart by tag.
type ID struct {
	channel Channel
	number  uint32
}

// NewID makes an id whose events carry a tag. With tag 0 there are none.
func (c Channel) NewID(tag uint64) (ID, error) {
	m := newMessage[abi.CMCreateIDReq, uint32](abi.CMCreateID)
	m.body = abi.CMCreateIDReq{UID: tag, Response: m.responseAddr(), PS: abi.PortSpaceTCP, QPType: abi.QPTypeRC}
	err := c.Write(m.bytes())
	return ID{c, m.response}, err
}

// Destroy frees the id. A handshake under way is rejected.
func (id ID) Destroy() error {
	_, err := ask(id, abi.CMDestroyID, 0, uint32(0))
	return err
}

func (id ID) tell(command, value uint32) error {
	return tell(id.channel, command, abi.CMValueReq{ID: id.number, Value: value})
}

// SetTOS sets the type of service, before the route is resolved.
func (id ID) SetTOS(tos uint8) error { return setOption(id, abi.OptionTOS, tos) }

// SharePort lets other ids that do not listen have the same port.
func (id ID) SharePort() error { return setOption(id, abi.OptionReuseAddr, int32(1)) }

func setOption[Value any](id ID, name uint32, value Value) error {
	m := newMessage[abi.CMOptionReq, Value](abi.CMSetOption)
	m.header.Out, m.response = 0, value
	m.body = abi.CMOptionReq{Optval: m.responseAddr(), ID: id.number, Optname: name, Optlen: uint32(abi.Size[Value]())}
	return id.channel.Write(m.bytes())
}

// Bind gives the id a local address, and with it a device.
func (id ID) Bind(local netip.AddrPort) error {
	return tell(id.channel, abi.CMBindIP, abi.CMBindReq{Addr: abi.NewSockaddr(local), ID: id.number})
}

// Listen starts the delivery of connection requests.
func (id ID) Listen(backlog int) error { return id.tell(abi.CMListen, uint32(backlog)) }

// ResolveAddr starts the search for a peer's hardware address.
func (id ID) ResolveAddr(local, remote netip.AddrPort, timeout time.Duration) error {
	return tell(id.channel, abi.CMResolveIP, abi.CMResolveReq{
		SrcAddr: abi.NewSockaddr(local), DstAddr: abi.NewSockaddr(remote), ID: id.number, TimeoutMS: milliseconds(timeout),
	})
}

// ResolveRoute starts the search for a path.
func (id ID) ResolveRoute(timeout time.Duration) error {
	return id.tell(abi.CMResolveRoute, milliseconds(timeout))
}

func milliseconds(d time.Duration) uint32 { return uint32(min(max(d.Milliseconds(), 1), 1<<30)) }

// Route tells the id's addresses and device. PortNum is 0 if it has no device,
// and IbdevIndex is kernel.NoIndex before Linux 5.8.
func (id ID) Route() (abi.CMRouteResp, error) {
	return ask(id, abi.CMQueryRoute, 0, abi.CMRouteResp{IbdevIndex: kernel.NoIndex})
}

// QPAttr returns what moves the id's queue pair to a state.
func (id ID) QPAttr(state uint32) (abi.QPAttr, error) {
	return ask(id, abi.CMInitQPAttr, state, abi.QPAttr{})
}

// connParam offers and asks for no RDMA READ.
func connParam(qp uint32, p verbs.Params) abi.ConnParam {
	c := abi.ConnParam{QPNum: qp, FlowControl: 1, RetryCount: min(p.Retries, 7), RNRRetryCount: min(p.RNRRetries, 7), Valid: 1}
	c.PrivateDataLen = uint8(copy(c.PrivateData[:], p.Data))
	return c
}

// Connect sends a request.
func (id ID) Connect(qp uint32, p verbs.Params) error {
	return tell(id.channel, abi.CMConnect, abi.CMConnectReq{ConnParam: connParam(qp, p), ID: id.number})
}

// Accept answers a request, and gives the id its tag.
func (id ID) Accept(tag uint64, qp uint32, p verbs.Params) error {
	return tell(id.channel, abi.CMAccept, abi.CMAcceptReq{UID: tag, ConnParam: connParam(qp, p), ID: id.number})
}

// Confirm answers the peer's acceptance, which ends the handshake.
func (id ID) Confirm() error { return tell(id.channel, abi.CMAccept, abi.CMAcceptReq{ID: id.number}) }

// AssumeConfirmed ends the handshake of an accepted request without the peer's confirmation.
func (id ID) AssumeConfirmed() error { return id.tell(abi.CMNotify, abi.EventEstablished) }

// Reject refuses a request.
func (id ID) Reject(data []byte) error {
	r := abi.CMRejectReq{ID: id.number}
	r.PrivateDataLen = uint8(copy(r.PrivateData[:], data))
	return tell(id.channel, abi.CMReject, r)
}

// Disconnect starts a disconnection, or answers the peer's.
func (id ID) Disconnect() error { return id.tell(abi.CMDisconnect, 0) }
