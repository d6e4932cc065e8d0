// Package ptlrpctest is a Lustre server for tests: an MGS and an OST that know a
// few operations. It needs no kernel module, and runs on the in-memory network of
// package transporttest as well as on a real one.
package ptlrpctest

import (
	"cmp"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/lnetgo/lnetgo/ptlrpc"
	"github.com/lnetgo/lnetgo/ptlrpc/rpcwire"
	"github.com/lnetgo/lnetgo/transport"
)

// Config describes a Server. Every zero value works; the default stands in brackets.
type Config struct {
	// FileSystem is the name of the one file system ["mock"].
	FileSystem string
	// Targets is its target list [an MDT and an OST, both on this node]. Whatever
	// it says, the server itself is the MGS and every OST, with one set of objects.
	Targets []ptlrpc.Target
	// Unregistered are further targets, which only its client log has.
	Unregistered []ptlrpc.ConfiguredTarget
	// Version is the release that the server claims to be [2.17.0].
	Version ptlrpc.Version
	// NoMGS refuses connects to the MGS, as a failover node does that stands by.
	NoMGS bool
	// Delay is how long each request takes. The client gets early replies if that
	// is longer than it allows.
	Delay time.Duration
	// Wrap, if set, puts a handler around the server's own, to add operations or faults.
	Wrap func(ptlrpc.Handler) ptlrpc.Handler
	// Limits sets the workers and buffers of each service. Its Service and Handler
	// are not used.
	Limits ptlrpc.ServerConfig
}

// Stats counts a Server's work.
type Stats struct {
	// Requests have been served on the present node, which has so many request Buffers.
	Requests uint64
	Buffers  int
	// Clients are connected, and Recovering of them have yet to end their replay.
	Clients, Recovering int
}

// A Server answers RPCs on a node.
type Server struct {
	config Config
	log    *clientLog

	mu       sync.RWMutex
	services []*ptlrpc.Server
	exports  map[uint64]*export // by handle
	byName   map[exportName]*export
	objects  map[ptlrpc.FID]*object
}

type exportName struct{ target, client string }

// An export is the server's record of a client.
type export struct {
	name       exportName
	handle     uint64
	count      uint32
	recovering bool
}

// Start serves on node, which should listen with PID 12345.
func Start(node *transport.Node, c Config) (*Server, error) {
	c.FileSystem, c.Version = cmp.Or(c.FileSystem, "mock"), cmp.Or(c.Version, ptlrpc.ClientVersion)
	if err := ptlrpc.CheckFileSystemName(c.FileSystem); err != nil {
		return nil, err
	}
	if c.Targets == nil {
		c.Targets = []ptlrpc.Target{{Type: ptlrpc.TypeMDT, NIDs: node.NIDs()}, {Type: ptlrpc.TypeOST, NIDs: node.NIDs()}}
	}
	s := &Server{config: c, log: newClientLog(&c), exports: map[uint64]*export{}, byName: map[exportName]*export{}, objects: map[ptlrpc.FID]*object{}}
	if err := s.serve(node); err != nil {
		return nil, err
	}
	return s, nil
}

func (s *Server) serve(node *transport.Node) error {
	for service, operations := range map[*ptlrpc.Service]ptlrpc.Mux{
		&ptlrpc.MGS: {rpcwire.LogOpen: s.openLog, rpcwire.LogReadHeader: s.readLogHeader, rpcwire.LogNextBlock: s.readLogBlock, rpcwire.MGSConfigRead: s.listTargets},
		&ptlrpc.OST: {rpcwire.OSTGetattr: s.stat, rpcwire.OSTRead: s.read, rpcwire.OSTWrite: s.write},
	} {
		c := s.config.Limits
		c.Service, c.Handler = *service, ptlrpc.HandlerFunc(func(c *ptlrpc.Call) error { return s.dispatch(service, operations, c) })
		if s.config.Wrap != nil {
			c.Handler = s.config.Wrap(c.Handler)
		}
		server, err := ptlrpc.Serve(node, c)
		if err != nil {
			s.Close()
			return err
		}
		s.mu.Lock()
		s.services = append(s.services, server)
		s.mu.Unlock()
	}
	return nil
}

// Close stops the server, and leaves its node open.
func (s *Server) Close() {
	s.mu.RLock()
	services := s.services
	s.mu.RUnlock()
	for _, service := range services {
		service.Close()
	}
}

// Failover stops the server and starts it on node, which may be the same one. As
// in Lustre, the MGS forgets its clients, and the OST waits for its own to recover.
func (s *Server) Failover(node *transport.Node) error {
	s.Close()
	s.mu.Lock()
	s.services = nil
	clear(s.exports)
	for name, e := range s.byName {
		if e.recovering = true; name.target == mgsName {
			delete(s.byName, name)
		}
	}
	s.mu.Unlock()
	return s.serve(node)
}

// Evict makes the server forget every client.
func (s *Server) Evict() {
	s.mu.Lock()
	defer s.mu.Unlock()
	clear(s.exports)
	clear(s.byName)
}

// Stats returns the counters.
func (s *Server) Stats() Stats {
	s.mu.RLock()
	defer s.mu.RUnlock()
	stats := Stats{Clients: len(s.byName)}
	for _, e := range s.byName {
		if e.recovering {
			stats.Recovering++
		}
	}
	for _, service := range s.services {
		counts := service.Stats()
		stats.Requests, stats.Buffers = stats.Requests+counts.Requests, stats.Buffers+counts.Buffers
	}
	return stats
}

func (s *Server) dispatch(service *ptlrpc.Service, operations ptlrpc.Mux, c *ptlrpc.Call) error {
	if s.config.Delay > 0 {
		select {
		case <-time.After(s.config.Delay):
		case <-c.Context().Done():
			return ptlrpc.ErrNoReply
		}
	}
	body := &c.Request.Body
	if body.Opcode == service.Connect {
		return s.connect(service, c)
	}
	s.mu.RLock()
	e := s.exports[body.Handle]
	stale := e != nil && body.ConnectCount < e.count
	s.mu.RUnlock()
	switch {
	case e == nil:
		return c.Reject(rpcwire.ENOTCONN)
	case stale:
		return ptlrpc.ErrNoReply
	case body.Opcode == service.Disconnect:
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.exports, e.handle)
		delete(s.byName, e.name)
	case body.Opcode != rpcwire.OBDPing:
		return operations.ServeRPC(c)
	case body.Flags&rpcwire.FlagLockReplayDone != 0:
		s.mu.Lock()
		defer s.mu.Unlock()
		e.recovering = false
	}
	return nil
}

const mgsName = "MGS"

func (s *Server) hasTarget(service *ptlrpc.Service, name string) bool {
	if service == &ptlrpc.MGS {
		return name == mgsName && !s.config.NoMGS
	}
	for _, t := range s.config.Targets {
		if t.Type == ptlrpc.TypeOST && name == s.config.FileSystem+"-"+t.Name()+"_UUID" {
			return true
		}
	}
	return false
}

func (s *Server) connect(service *ptlrpc.Service, c *ptlrpc.Call) error {
	var data ptlrpc.ConnectData
	if err := c.Request.Unpack(3, &data); err != nil {
		return err
	}
	name, reply := exportName{rpcwire.Text(c.Request.Buffers[0]), rpcwire.Text(c.Request.Buffers[1])}, &c.Reply.Body
	switch {
	case !s.hasTarget(service, name.target):
		return c.Reject(rpcwire.ENODEV)
	case data.Flags&ptlrpc.ConnectFull20 == 0:
		return c.Reject(rpcwire.EPROTO)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	e := s.byName[name]
	switch {
	case e == nil:
		e = &export{name: name, handle: rand.Uint64() | 1}
	case c.Request.Body.ConnectCount <= e.count:
		return c.Reject(rpcwire.EALREADY)
	case e.recovering:
		reply.OpFlags = rpcwire.OpRecovering
	default:
		reply.OpFlags = rpcwire.OpReconnect
	}
	if service == &ptlrpc.OST {
		reply.OpFlags |= rpcwire.OpReplayable
	}
	e.count, s.byName[name], s.exports[e.handle] = c.Request.Body.ConnectCount, e, e
	data.Flags, data.Version, data.BulkSize = data.Flags&service.Flags, s.config.Version, min(data.BulkSize, maxBulk)
	reply.Handle, c.Reply.Buffers = e.handle, [][]byte{c.Reply.Pack(&data)}
	return nil
}
