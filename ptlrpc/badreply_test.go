package ptlrpc_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/lnetgo/lnetgo/lnd/lndtest"
	"github.com/lnetgo/lnetgo/ptlrpc"
	"github.com/lnetgo/lnetgo/ptlrpc/ptlrpctest"
	"github.com/lnetgo/lnetgo/ptlrpc/rpcwire"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// A forger answers one opcode with messages of the test's own making.
type forger struct {
	*site
	call *ptlrpc.Call
}

func (f forger) put(from *transport.Node, portal uint32, bits uint64, data []byte) {
	_, err := from.Put(context.Background(), transport.Request{Target: f.call.From, Portal: portal, MatchBits: bits, Data: data})
	if synctest.Wait(); err != nil {
		f.t.Error(err)
	}
}

func (f forger) reply(data []byte) { f.put(f.node, ptlrpc.OST.ReplyPortal, f.call.XID, data) }

func (f forger) message(edit func(*rpcwire.Message)) []byte {
	m := f.call.Reply
	edit(&m)
	return m.Bytes()
}

func (f forger) saying(text string) []byte {
	return f.message(func(m *rpcwire.Message) { m.Buffers = [][]byte{[]byte(text)} })
}

func withForger(t *testing.T, op rpcwire.Opcode, answer func(forger), test func(*testing.T, *ptlrpc.Client)) {
	var at *site
	atSite(t, on(op, func(c *ptlrpc.Call, _ ptlrpc.Handler) error {
		answer(forger{at, c})
		return ptlrpc.ErrNoReply
	}), func(t *testing.T, s *site) {
		at, s.dialer.NoResend = s, true
		node := s.Node("tcp")
		ost := s.connect(node, ptlrpc.OST)
		test(t, ost)
		time.Sleep(2 * time.Minute)
		expect(t, "a ping afterwards", ost.Ping(t.Context()), nil)
		if synctest.Wait(); node.Stats().Buffers != 0 {
			t.Errorf("%d buffers are left attached", node.Stats().Buffers)
		}
	})
}

func TestBadReplies(t *testing.T) {
	edited := func(edit func(*rpcwire.Message)) func(forger) { return func(f forger) { f.reply(f.message(edit)) } }
	for name, c := range map[string]struct {
		answer func(forger)
		want   error
	}{
		"twice":      {answer: func(f forger) { f.reply(f.saying("true")); f.reply(f.saying("fake")) }},
		"slow twice": {answer: func(f forger) { time.Sleep(time.Second); f.reply(f.saying("true")); f.reply(f.saying("fake")) }},
		"from another node": {answer: func(f forger) {
			f.put(f.Node("tcp"), ptlrpc.OST.ReplyPortal, f.call.XID, f.saying("fake"))
			f.reply(f.saying("true"))
		}},
		"after a damaged early reply": {answer: func(f forger) {
			f.reply(f.message(func(m *rpcwire.Message) { m.Checksum = 1 }))
			f.reply(f.saying("true"))
		}},
		"big-endian": {answer: edited(func(m *rpcwire.Message) { m.BigEndian, m.Buffers = true, [][]byte{[]byte("true")} })},
		"late": {func(f forger) {
			stop := f.Drop(func(m lndtest.Message) bool { return m.Header.Portal == ptlrpc.OST.ReplyPortal }) // the early ones
			time.Sleep(time.Minute)
			stop()
			f.reply(f.saying("fake"))
		}, transport.ErrTimeout},
		"empty": {func(f forger) { f.reply(nil) }, rpcwire.ErrMalformed},
		"with a length past the end": {func(f forger) {
			b := f.saying("fake")
			binary.LittleEndian.PutUint32(b[36:], 100)
			f.reply(b)
		}, rpcwire.ErrMalformed},
		"too large":               {func(f forger) { f.reply(f.saying(strings.Repeat("x", 2000))) }, ptlrpc.ErrReplySize},
		"to another opcode":       {edited(func(m *rpcwire.Message) { m.Body.Opcode++ }), rpcwire.ErrMalformed},
		"a request":               {edited(func(m *rpcwire.Message) { m.Body.Type = rpcwire.TypeRequest }), rpcwire.ErrMalformed},
		"an error with no status": {edited(func(m *rpcwire.Message) { m.Body.Type = rpcwire.TypeError }), rpcwire.ErrMalformed},
	} {
		t.Run(name, func(t *testing.T) {
			withForger(t, rpcwire.OSTGetInfo, c.answer, func(t *testing.T, ost *ptlrpc.Client) {
				reply, err := ost.Call(t.Context(), ptlrpc.Request{Opcode: rpcwire.OSTGetInfo})
				time.Sleep(time.Second)
				if expect(t, "the call", err, c.want); err != nil && reply != nil || err == nil && string(reply.Buffers[0]) != "true" {
					t.Errorf("the reply is %+v", reply)
				}
			})
		})
	}
}

func TestBulkIsCheckedAgainstTheReply(t *testing.T) {
	const whole = wire.MTU
	for name, c := range map[string]struct {
		pieces []int
		status int32
		want   error
	}{
		"whole":               {[]int{whole, 8192}, whole + 8192, nil},
		"short":               {[]int{4096, 0}, 4096, nil},
		"with a hole":         {[]int{4096, 8192}, 4096 + 8192, ptlrpc.ErrBulk},
		"less than it says":   {[]int{whole, 4096}, whole + 8192, ptlrpc.ErrBulk},
		"more than it says":   {[]int{whole, 4096}, whole, ptlrpc.ErrBulk},
		"more than was asked": {[]int{whole, 8193}, whole + 8192, ptlrpc.ErrBulk},
		"missing a piece":     {[]int{whole}, whole, ptlrpc.ErrBulk},
	} {
		t.Run(name, func(t *testing.T) {
			withForger(t, rpcwire.OSTRead, func(f forger) {
				// The reply overtakes the bulk.
				f.reply(f.message(func(m *rpcwire.Message) { m.Body.Status = c.status }))
				for i, length := range c.pieces {
					f.put(f.node, ptlrpc.OST.BulkPortal, f.call.Request.Body.MatchBits-1+uint64(i), bytes.Repeat([]byte{1}, length))
				}
			}, func(t *testing.T, ost *ptlrpc.Client) {
				data := make([]byte, whole+8192)
				n, err := ost.ReadObject(t.Context(), ptlrpc.FID{}, 0, data)
				if expect(t, "the read", err, c.want); err == nil && n != int(c.status) || bytes.IndexByte(data[:n], 0) >= 0 {
					t.Errorf("it returned %d bytes, or some that never came", n)
				}
			})
		})
	}
	withForger(t, rpcwire.OSTWrite, func(f forger) {
		expect(t, "taking a part", f.call.ReceiveBulk(make([]byte, 10)), nil)
		f.reply(f.call.Reply.Bytes())
	}, func(t *testing.T, ost *ptlrpc.Client) {
		_, err := ost.WriteObject(t.Context(), ptlrpc.FID{}, 0, make([]byte, 100))
		expect(t, "a write that was taken in part", err, ptlrpc.ErrBulk)
	})
}

func FuzzReply(f *testing.F) {
	for _, payload := range captured(f)[ptlrpc.OST.ReplyPortal] {
		f.Add(payload)
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		withForger(t, rpcwire.OSTStatfs, func(f forger) { f.reply(b[:min(len(b), wire.MTU)]) }, func(t *testing.T, ost *ptlrpc.Client) {
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			defer cancel()
			reply, err := ost.Call(ctx, ptlrpc.Request{Opcode: rpcwire.OSTStatfs})
			if m, bad := rpcwire.Parse(b); err == nil && (bad != nil || !bytes.Equal(m.Bytes(), reply.Bytes()) || m.Body.Status < 0) {
				t.Errorf("it was taken for %+v", reply)
			}
		})
	})
}

func TestHazardsAreRefusedByName(t *testing.T) {
	config := func(name string, edit func(*ptlrpc.ConfigRequest)) ptlrpc.Request {
		r := ptlrpc.ConfigRequest{Type: ptlrpc.ConfigTargets, UnitBits: 12, Units: 1}
		copy(r.Name[:], name)
		edit(&r)
		return ptlrpc.Request{Opcode: rpcwire.MGSConfigRead, Buffers: [][]byte{new(rpcwire.Message).Pack(&r)}, Bulk: make([]byte, 4096)}
	}
	connect := func(op rpcwire.Opcode, flags uint64) ptlrpc.Request {
		return ptlrpc.Request{Opcode: op, Buffers: [][]byte{nil, nil, nil, new(rpcwire.Message).Pack(&ptlrpc.ConnectData{Flags: flags})}}
	}
	same := func(*ptlrpc.ConfigRequest) {}
	disguised := ptlrpc.Request{Opcode: rpcwire.OBDPing, Edit: func(m *rpcwire.Message) { m.Body.Opcode = rpcwire.MGSTargetDel }}
	read := ptlrpc.Request{Opcode: rpcwire.OSTRead, Bulk: make([]byte, 4096)}
	for _, buffer := range []any{ptlrpc.Object{}, ptlrpc.Transfer{Extents: 1}, ptlrpc.Extent{Length: 2 * wire.MTU}} {
		read.Buffers = append(read.Buffers, new(rpcwire.Message).Pack(buffer))
	}
	requests := map[ptlrpc.Hazard]ptlrpc.Request{
		ptlrpc.LongConfigName:       config("ninechars-cliir", same),
		ptlrpc.UnknownFileSystem:    config("typo-cliir", same),
		ptlrpc.ConfigSizes:          config("mock-cliir", func(r *ptlrpc.ConfigRequest) { r.UnitBits = 2 }),
		ptlrpc.ConfigChange:         disguised,
		ptlrpc.NoImperativeRecovery: connect(rpcwire.MGSConnect, 0),
		ptlrpc.NoImplicitInherit:    connect(rpcwire.MDSConnect, 0),
		ptlrpc.ServerIdentity:       connect(rpcwire.OSTConnect, ptlrpc.ConnectMDS),
		ptlrpc.BulkMismatch:         read,
		ptlrpc.UnansweredLocks:      {Opcode: rpcwire.LDLMEnqueue},
	}
	atSite(t, ptlrpctest.Config{}, func(t *testing.T, s *site) {
		for _, hazard := range ptlrpc.Hazards() {
			for _, allowed := range []bool{false, true} {
				s.dialer.Allow = nil
				for _, other := range ptlrpc.Hazards() {
					if allowed || other != hazard {
						s.dialer.Allow = append(s.dialer.Allow, other)
					}
				}
				mgs := s.connect(s.Client("tcp"), ptlrpc.MGS)
				before, r := s.server.Stats().Requests, requests[hazard]
				r.NoResend = true
				_, err := mgs.Call(t.Context(), r)
				refused := errors.Is(err, ptlrpc.ErrHarmful) && strings.Contains(err.Error(), string(hazard))
				if sent := s.server.Stats().Requests > before; refused == allowed || sent != allowed {
					t.Errorf("%s, allowed %v: sent %v: %v", hazard, allowed, sent, err)
				}
			}
		}
	})
}
