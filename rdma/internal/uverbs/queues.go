//go:build linux && (amd64 || arm64)

package uverbs

import (
	"os"

	"github.com/lnetgo/lnetgo/rdma/internal/abi"
)

// A Channel carries the wake-ups of a completion queue, 8 bytes a read.
type Channel struct {
	*os.File
	fd uint32 // File.Fd could take the file out of the poller
}

// NewChannel makes a completion channel.
func (x *Context) NewChannel() (ch Channel, err error) {
	err = x.command(abi.CmdCreateChannel, abi.Bytes(&abi.Query{}), abi.Bytes(&ch.fd), Driver{})
	if err == nil {
		ch.File, err = pollable(ch.fd, "RDMA completion channel")
	}
	return ch, failed("create a completion channel", err)
}

// A CQSpec describes a completion queue.
type CQSpec struct {
	Entries uint32
	Vector  uint32
	Channel Channel
	Tag     uint64 // names it in asynchronous events
}

// CreateCQ returns the handle of a new completion queue.
func (x *Context) CreateCQ(s CQSpec, d Driver) (uint32, error) {
	c := x.Begin(abi.ObjectCQ, abi.MethodCQCreate)
	defer x.End(c)
	handle := c.Object(abi.AttrCQHandle, 0)
	c.In(abi.AttrCQEntries, abi.Bytes(&s.Entries))
	c.In(abi.AttrCQUserHandle, abi.Bytes(&s.Tag))
	c.Object(abi.AttrCQChannel, s.Channel.fd)
	c.In(abi.AttrCQVector, abi.Bytes(&s.Vector))
	c.Out(abi.AttrCQEntriesOut, 4)
	err := x.doWith(c, d)
	resp := abi.CreateCQResp{Handle: uint32(*handle)}
	if err == ErrNoMethod {
		req := abi.CreateCQ{UserHandle: s.Tag, CQE: s.Entries, CompVector: s.Vector, CompChannel: int32(s.Channel.fd)}
		err = x.command(abi.CmdCreateCQ, abi.Bytes(&req), abi.Bytes(&resp), d)
	}
	return resp.Handle, failed("create a completion queue", err)
}

// DestroyCQ undoes CreateCQ.
func (x *Context) DestroyCQ(handle uint32) error {
	var eventCounts [8]byte
	return destroyed("destroy a completion queue",
		x.command(abi.CmdDestroyCQ, abi.Bytes(&abi.Destroy{Handle: handle}), eventCounts[:], Driver{}))
}

// ArmCQ asks for a wake-up, where that is the kernel's job.
func (x *Context) ArmCQ(handle uint32) error {
	return failed("arm a completion queue", x.command(abi.CmdReqNotifyCQ, abi.Bytes(&abi.ReqNotifyCQ{Handle: handle}), nil, Driver{}))
}

// A QPSpec describes a reliable connected queue pair with one buffer a request.
type QPSpec struct {
	Sends, Recvs, Inline uint32
	Tag                  uint64 // names it in asynchronous events
}

// CreateQP returns the handle and the number of a new queue pair.
func (x *Context) CreateQP(cq uint32, s QPSpec, d Driver) (handle, number uint32, err error) {
	caps := abi.QPCaps{MaxSendWR: s.Sends, MaxRecvWR: s.Recvs, MaxSendSGE: 1, MaxRecvSGE: 1, MaxInlineData: s.Inline}
	c := x.Begin(abi.ObjectQP, abi.MethodQPCreate)
	defer x.End(c)
	newHandle := c.Object(abi.AttrQPHandle, 0)
	c.Object(abi.AttrQPPD, x.pd)
	c.Object(abi.AttrQPSendCQ, cq)
	c.Object(abi.AttrQPRecvCQ, cq)
	c.In(abi.AttrQPUserHandle, abi.Bytes(&s.Tag))
	c.In(abi.AttrQPCaps, abi.Bytes(&caps))
	c.Const(abi.AttrQPType, abi.QPTypeRC)
	c.Out(abi.AttrQPCapsOut, abi.Size[abi.QPCaps]())
	newNumber := c.Out(abi.AttrQPNumberOut, 4)
	err = x.doWith(c, d)
	resp := abi.CreateQPResp{Handle: uint32(*newHandle), QPN: *abi.At[uint32](newNumber)}
	if err == ErrNoMethod {
		req := abi.CreateQP{UserHandle: s.Tag, PDHandle: x.pd, SendCQHandle: cq, RecvCQHandle: cq, Caps: caps, QPType: abi.QPTypeRC}
		err = x.command(abi.CmdCreateQP, abi.Bytes(&req), abi.Bytes(&resp), d)
	}
	return resp.Handle, resp.QPN, failed("create a queue pair", err)
}

// ModifyQP moves a queue pair to the state in a, with the attributes in its mask.
func (x *Context) ModifyQP(handle uint32, a *abi.QPAttr) error {
	req := abi.ModifyQP{
		QPHandle: handle, AttrMask: a.QPAttrMask, QPState: uint8(a.QPState),
		Dest: dest(&a.AHAttr), PortNum: a.PortNum, PkeyIndex: a.PkeyIndex, Timeout: a.Timeout,
		AltDest: dest(&a.AltAHAttr), AltPortNum: a.AltPortNum, AltPkeyIndex: a.AltPkeyIndex, AltTimeout: a.AltTimeout,
		PathMTU: uint8(a.PathMTU), PathMigState: uint8(a.PathMigState),
		RQPSN: a.RQPSN, SQPSN: a.SQPSN, DestQPNum: a.DestQPNum, QPAccessFlags: a.QPAccessFlags,
		MaxRdAtomic: a.MaxRdAtomic, MaxDestRdAtomic: a.MaxDestRdAtomic,
		MinRNRTimer: a.MinRNRTimer, RetryCnt: a.RetryCnt, RNRRetry: a.RNRRetry,
	}
	return failed("change a queue pair's state", x.command(abi.CmdModifyQP, abi.Bytes(&req), nil, Driver{}))
}

func dest(a *abi.AHAttr) abi.QPDest {
	return abi.QPDest{
		Dgid: a.Dgid, FlowLabel: a.FlowLabel, SgidIndex: a.SgidIndex, HopLimit: a.HopLimit, TrafficClass: a.TrafficClass,
		Dlid: a.Dlid, SL: a.SL, SrcPathBits: a.SrcPathBits, StaticRate: a.StaticRate, IsGlobal: a.IsGlobal, PortNum: a.PortNum,
	}
}

// RingDoorbell starts a send queue, where that is the kernel's job.
func (x *Context) RingDoorbell(qp uint32) error {
	var badRequest [4]byte
	req := abi.PostSend{QPHandle: qp, WQESize: abi.SendWRSize}
	return failed("start the send queue", x.command(abi.CmdPostSend, abi.Bytes(&req), badRequest[:], Driver{}))
}

// DestroyQP undoes CreateQP.
func (x *Context) DestroyQP(handle uint32) error {
	var eventCount [4]byte
	return destroyed("destroy a queue pair",
		x.command(abi.CmdDestroyQP, abi.Bytes(&abi.Destroy{Handle: handle}), eventCount[:], Driver{}))
}
