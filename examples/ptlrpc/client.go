package ptlrpc

import (
	"context"
	"crypto/rand"
	"fmt"
	"time"

	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// Service is how one kind of server is reached.
type Service struct {
	RequestPortal, ReplyPortal, BulkPortal uint32
	Connect, Disconnect                    Opcode
	// Flavor is null security, with the kind of client in its top byte.
	Flavor uint32
	// Flags are the connect flags to ask for.
	Flags uint64
}

// The connect flags in use here.
const (
	ConnectServerLock    = 0x10
	ConnectVersion       = 0x20
	ConnectBulkSize      = 0x40000
	ConnectAdaptive      = 0x1000000
	ConnectFull20        = 0x1000000000
	ConnectImperative    = 0x10000000000
	ConnectBulkMatchBits = 0x2000000000000000

	commonFlags = ConnectVersion | ConnectAdaptive | ConnectFull20 | ConnectBulkMatchBits
)

var (
	// MGS is a management server, whose target is named "MGS". A client without
	// ConnectImperative would turn off fast recovery for the file system it reads.
	MGS = Service{26, 25, 33, MGSConnect, MGSDisconnect, 3 << 24, commonFlags | ConnectImperative}
	// OST is an object server, whose targets have names like "lab-OST0000_UUID".
	OST = Service{28, 4, 8, OSTConnect, OSTDisconnect, 0, commonFlags | ConnectBulkSize | ConnectServerLock}
)

// Version is a Lustre release.
type Version uint32

func (v Version) String() string {
	return fmt.Sprintf("%d.%d.%d.%d", byte(v>>24), byte(v>>16), byte(v>>8), byte(v))
}

// ConnectData is what both sides say of themselves (obd_connect_data). It has the
// wire's layout.
type ConnectData struct {
	Flags    uint64
	Version  Version
	_        [8]byte
	BulkSize uint32 // the most in one RPC, with ConnectBulkSize
	_        [168]byte
}

// A Client is a connection to one target. Calls may run at the same time.
type Client struct {
	// Server is what the server said of itself.
	Server ConnectData
	// Timeout is how long the server is given for an RPC, unless it asks for more.
	Timeout time.Duration

	node    *transport.Node
	server  wire.ProcessID
	service Service
	handle  uint64
}

// Connect connects to a target at any NID of its server. The server may evict a
// client that makes no call for a minute or two.
func Connect(ctx context.Context, node *transport.Node, server wire.NID, service Service, target string) (*Client, error) {
	const (
		uuidSize       = 39
		ourVersion     = 0x02110000
		connectInitial = 0x20
	)
	if len(target) >= uuidSize {
		return nil, fmt.Errorf("%w: the target name %q is too long", transport.ErrInvalid, target)
	}
	uuid := func(text string) []byte { return append([]byte(text), make([]byte, uuidSize-len(text))...) }
	c := &Client{Timeout: 30 * time.Second, node: node, server: wire.ProcessID{NID: server, PID: wire.LustrePID}, service: service}
	reply, err := c.Call(ctx, Request{Opcode: service.Connect, opFlags: connectInitial, Buffers: [][]byte{
		uuid(target),
		uuid("lnetgo-" + rand.Text()),
		Pack(uint64(1)), // our handle for the connection
		Pack(&ConnectData{Flags: service.Flags, Version: ourVersion, BulkSize: MaxBulk}),
	}})
	if err == nil {
		err = reply.Unpack(0, &c.Server)
	}
	if err != nil {
		return nil, fmt.Errorf("connecting to %s: %w", target, err)
	}
	c.handle = reply.Body.Handle
	return c, nil
}

// Ping tells the server that the client is alive.
func (c *Client) Ping(ctx context.Context) error {
	_, err := c.Call(ctx, Request{Opcode: OBDPing})
	return err
}

// Disconnect makes the server forget the client.
func (c *Client) Disconnect(ctx context.Context) error {
	_, err := c.Call(ctx, Request{Opcode: c.service.Disconnect})
	return err
}
