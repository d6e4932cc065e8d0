//go:build linux && (amd64 || arm64)

package mlx5test

import (
	"math/bits"
	"os"
	"syscall"
	"unsafe"

	"github.com/lnetgo/lnetgo/rdma/internal/abi"
)

// The adapter's limits, those of a ConnectX-5.
const (
	vectors        = 8
	maxQueue       = 1 << 15
	maxCompletions = 1 << 22
	maxEntrySize   = 1024
	registerSize   = 512
	noIndex        = 0xffffff
)

var pageSize = os.Getpagesize()

// commands gives the sizes of request and response. Posting, polling and arming
// are missing, as they are from the driver.
var commands = map[uint32]struct{ in, out int }{
	abi.CmdGetContext:    {8, abi.Size[abi.GetContextResp]()},
	abi.CmdQueryDevice:   {8, abi.Size[abi.QueryDeviceResp]()},
	abi.CmdQueryPort:     {abi.Size[abi.QueryPort](), abi.Size[abi.QueryPortResp]()},
	abi.CmdAllocPD:       {8, 4},
	abi.CmdRegMR:         {abi.Size[abi.RegMR](), abi.Size[abi.RegMRResp]()},
	abi.CmdDeregMR:       {4, 0},
	abi.CmdAllocMW:       {abi.Size[abi.AllocMW](), abi.Size[abi.AllocMWResp]()},
	abi.CmdDeallocMW:     {abi.Size[abi.DeallocMW](), 0},
	abi.CmdCreateChannel: {8, 4},
	abi.CmdCreateCQ:      {abi.Size[abi.CreateCQ](), abi.Size[abi.CreateCQResp]()},
	abi.CmdDestroyCQ:     {abi.Size[abi.Destroy](), 8},
	abi.CmdCreateQP:      {abi.Size[abi.CreateQP](), abi.Size[abi.CreateQPResp]()},
	abi.CmdModifyQP:      {abi.Size[abi.ModifyQP](), 0},
	abi.CmdDestroyQP:     {abi.Size[abi.Destroy](), 4},
}

func reply[T any](out []byte, v T) { copy(out, abi.Bytes(&v)) }

func (c *Context) run(command uint32, r request) error {
	if c.created == (command == abi.CmdGetContext) {
		return syscall.EINVAL
	}
	if err := c.host.failing[command]; err != nil {
		return err
	}
	switch command {
	case abi.CmdGetContext:
		if err := c.create(r); err != nil {
			return err
		}
		fd, w, err := c.newPipe()
		c.events = w
		reply(r.out, abi.GetContextResp{AsyncFD: fd, NumCompVectors: vectors})
		return err
	case abi.CmdQueryDevice:
		resp := abi.QueryDeviceResp{MaxQPWR: maxQueue, MaxSGE: 30, MaxCQE: maxCompletions - 1, PhysPortCnt: 1}
		if !c.host.NoWindows {
			resp.DeviceCapFlags = abi.CapWindowType2B
		}
		reply(r.out, resp)
	case abi.CmdQueryPort:
		resp := abi.QueryPortResp{State: abi.PortActive, ActiveMTU: 5, LinkLayer: 2}
		if c.host.down {
			resp.State = 1
		}
		if read[abi.QueryPort](r.in).PortNum != 1 {
			return syscall.EINVAL
		}
		reply(r.out, resp)
	case abi.CmdAllocPD:
		if len(r.driverOut) < 4 {
			return syscall.EFAULT
		}
		c.pd = c.newHandle()
		reply(r.out, c.pd)
	case abi.CmdRegMR:
		return c.register(r)
	case abi.CmdDeregMR:
		return c.destroyKey(c.regions, read[uint32](r.in))
	case abi.CmdAllocMW:
		return c.allocWindow(r)
	case abi.CmdDeallocMW:
		return c.destroyKey(c.windows, read[uint32](r.in))
	case abi.CmdCreateChannel:
		fd, _, err := c.newPipe()
		reply(r.out, fd)
		return err
	case abi.CmdCreateCQ:
		return c.createCQ(r)
	case abi.CmdDestroyCQ:
		clear(r.out)
		return c.destroyCQ(read[abi.Destroy](r.in).Handle)
	case abi.CmdCreateQP:
		return c.createQP(r)
	case abi.CmdModifyQP:
		return c.modifyQP(read[abi.ModifyQP](r.in))
	case abi.CmdDestroyQP:
		clear(r.out)
		return c.destroyQP(read[abi.Destroy](r.in).Handle)
	}
	return nil
}

func (c *Context) create(r request) error {
	req := read[abi.MLX5Context](r.driverIn)
	switch {
	case c.created, len(r.driverIn) < int(unsafe.Offsetof(req.MaxCQEVersion)), req.NumLowLatencyBfregs >= req.TotalNumBfregs:
		return syscall.EINVAL
	case req.Flags != 0 || req.CompMask != 0 || req.Reserved != [7]byte{}: // there is no DEVX here
		return syscall.EOPNOTSUPP
	case req.TotalNumBfregs > 512:
		return syscall.ENOMEM
	}
	c.note("context %x", r.driverIn)
	c.created, c.dynamic = true, c.host.Generation == Current && req.LibCaps&abi.MLX5LibDynamicUAR != 0
	if !c.host.CQEVersion0 {
		c.cqeVersion = min(1, req.MaxCQEVersion)
	}
	if !c.dynamic {
		perPage := uint32(2 * pageSize / uarSize)
		for ; c.registers < req.TotalNumBfregs; c.registers += perPage {
			c.newUAR(int64(len(c.uars) * pageSize))
		}
	}
	reply(r.driverOut, abi.MLX5ContextResp{
		QPTabSize: 1 << 18, BFRegSize: registerSize, TotBfregs: c.registers, CacheLineSize: 64,
		MaxSQDescSz: maxEntrySize, MaxRQDescSz: 512, MaxSendWqebb: maxQueue, MaxRecvWR: maxQueue, NumPorts: 1,
		ResponseLength: uint32(len(r.driverOut)), CQEVersion: c.cqeVersion, LogUARSize: 12, NumUarsPerPage: uint32(pageSize / uarSize),
	})
	return nil
}

// pin counts whole pages against the limit.
func (c *Context) pin(addr, length uint64) (pinned uint64, err error) {
	page := uint64(pageSize)
	pinned = (addr%page + length + page - 1) / page * page
	if c.host.pinned+pinned > c.host.MemlockLimit() {
		return 0, syscall.ENOMEM
	}
	c.host.pinned += pinned
	return pinned, nil
}

// A key is a region or a window.
type key struct {
	context *Context
	value   uint32
	start   uint64
	length  uint64
	access  uint32

	memory []byte // of a region
	pinned uint64

	window     bool
	bound      bool
	qp         uint32
	regionKey  uint32
	regionAddr uint64
}

func (c *Context) addKey(to map[uint32]*key, k *key) (handle uint32) {
	c.host.lastKey++
	k.context, k.value, handle = c, c.host.lastKey<<8|c.host.lastKey*0x3d&0xff, c.newHandle()
	c.host.keys[c.host.lastKey], to[handle] = k, k
	return handle
}

func (c *Context) register(r request) error {
	req := read[abi.RegMR](r.in)
	if req.PDHandle != c.pd || req.Length == 0 || (req.Start^req.IOVA)%uint64(pageSize) != 0 ||
		req.AccessFlags&(abi.AccessRemoteWrite|abi.AccessLocalWrite) == abi.AccessRemoteWrite ||
		req.AccessFlags&abi.AccessRelaxed != 0 && c.host.Generation != Current {
		return syscall.EINVAL
	}
	if req.AccessFlags&^(abi.AccessLocalWrite|abi.AccessRemoteWrite|abi.AccessWindowBind|abi.AccessRelaxed) != 0 {
		c.host.fault("memory is registered with access %#x", req.AccessFlags)
	}
	pinned, err := c.pin(req.Start, req.Length)
	if err != nil {
		return err
	}
	k := &key{start: req.IOVA, length: req.Length, access: req.AccessFlags, pinned: pinned, memory: c.process.Memory(req.Start, int(req.Length))}
	handle := c.addKey(c.regions, k)
	reply(r.out, abi.RegMRResp{Handle: handle, Lkey: k.value, Rkey: k.value})
	return nil
}

func (c *Context) allocWindow(r request) error {
	if req := read[abi.AllocMW](r.in); req.PDHandle != c.pd || req.MWType != abi.WindowType2 || c.host.NoWindows {
		return syscall.EINVAL
	}
	k := &key{window: true}
	handle := c.addKey(c.windows, k)
	reply(r.out, abi.AllocMWResp{Handle: handle, Rkey: k.value})
	return nil
}

func (c *Context) destroyKey(from map[uint32]*key, handle uint32) error {
	k := from[handle]
	if k == nil {
		return syscall.ENOENT
	}
	c.host.pinned -= k.pinned
	delete(from, handle)
	delete(c.host.keys, k.value>>8)
	return nil
}

// pinRing pins a ring and its record, which must be zero.
func (c *Context) pinRing(addr uint64, size int, recordAddr uint64) (r ring, err error) {
	if addr%uint64(pageSize) != 0 || recordAddr%64 != 0 {
		return r, syscall.EINVAL
	}
	if r.pinned, err = c.pin(addr, uint64(size+pageSize)); err != nil {
		return r, err
	}
	r.memory, r.record = c.process.Memory(addr, size), abi.At[[2]uint32](c.process.Memory(recordAddr, 8))
	if *r.record != [2]uint32{} {
		c.host.fault("a new doorbell record is %x", *r.record)
	}
	return r, nil
}

func (c *Context) createCQ(r request) (err error) {
	req, driver := read[abi.CreateCQ](r.in), read[abi.MLX5CreateCQ](r.driverIn)
	q := &cq{context: c, tag: req.UserHandle, vector: req.CompVector, size: 1 << bits.Len32(req.CQE), channel: c.pipes[uint32(req.CompChannel)]}
	switch {
	case driver.Flags == abi.MLX5CQUARPage && c.host.Generation == Current:
		q.uar = c.uarByID(uint32(driver.UARPageIndex))
	case driver.Flags == 0 && !c.dynamic:
		q.uar = c.uars[0]
	}
	if q.uar == nil || q.channel == nil || q.size > maxCompletions || req.CompVector >= vectors || len(r.driverOut) < 4 ||
		driver.CQESize != 64 || driver.CQECompEn != 0 || driver.Reserved != [6]byte{} {
		return syscall.EINVAL
	}
	if q.ring, err = c.pinRing(driver.BufAddr, int(q.size)*64, driver.DBAddr); err != nil {
		return err
	}
	for i := range q.size {
		if q.memory[i*64+63] != 0xf0 {
			c.host.fault("entry %d of a new completion queue is not marked invalid", i)
		}
	}
	c.note("CQ of %d on vector %d: %x", req.CQE, req.CompVector, r.driverIn[16:])
	c.host.lastCQ++
	q.number = c.host.lastCQ
	handle := c.newHandle()
	c.cqs[handle] = q
	reply(r.out, abi.CreateCQResp{Handle: handle, CQE: q.size - 1})
	reply(r.driverOut, q.number)
	return nil
}

func (c *Context) destroyCQ(handle uint32) error {
	q := c.cqs[handle]
	if q == nil {
		return syscall.ENOENT
	}
	for _, user := range c.qps {
		if user.sendCQ == q || user.recvCQ == q {
			return syscall.EBUSY
		}
	}
	c.host.pinned -= q.pinned
	delete(c.cqs, handle)
	return nil
}

func (c *Context) createQP(r request) (err error) {
	const scatterToCQE = 2 // allowed, and never done
	req, driver := read[abi.CreateQP](r.in), read[abi.MLX5CreateQP](r.driverIn)
	q := &qp{
		context: c, tag: req.UserHandle, sendCQ: c.cqs[req.SendCQHandle], recvCQ: c.cqs[req.RecvCQHandle],
		index: driver.Uidx, blocks: driver.SQWQECount, recvs: driver.RQWQECount,
	}
	var resp abi.MLX5CreateQPResp
	switch flags := driver.Flags &^ scatterToCQE; {
	case flags == abi.MLX5QPUARPage && c.host.Generation == Current:
		q.uar, resp.BfregIndex = c.uarByID(driver.BfregIndex), 1<<31
	case flags == 0 && !c.dynamic:
		// Deal the registers out in an order that reaches other pages, and register 0.
		register := (c.host.lastQP * 5) % c.registers
		perPage := uint32(pageSize / uarSize)
		q.uar, q.uarOffset, resp.BfregIndex = c.uars[register/2/perPage], int(register/2%perPage)*uarSize, register/2*4+register%2
	}
	powerOfTwo := func(n uint32) bool { return bits.OnesCount32(n) == 1 && n <= maxQueue }
	if q.uar == nil || q.sendCQ == nil || q.recvCQ == nil || req.PDHandle != c.pd || req.QPType != abi.QPTypeRC ||
		len(r.driverIn) < 48 || driver.Reserved != 0 || req.Caps.MaxRecvWR > maxQueue ||
		!powerOfTwo(q.blocks) || !powerOfTwo(q.recvs) || driver.RQWQEShift != 4 || q.recvs*16 < 64 ||
		q.index > noIndex || (q.index == noIndex) != (c.cqeVersion == 0) {
		return syscall.EINVAL
	}
	if q.ring, err = c.pinRing(driver.BufAddr, int(q.recvs*16+q.blocks*64), driver.DBAddr); err != nil {
		return err
	}
	c.note("QP: %x", r.driverIn[16:])
	c.host.lastQP++
	q.number = c.host.lastQP
	handle := c.newHandle()
	c.qps[handle], c.host.qps[q.number] = q, q
	reply(r.out, abi.CreateQPResp{Handle: handle, QPN: q.number, Caps: req.Caps})
	reply(r.driverOut, resp)
	return nil
}

// The attributes that each step of a queue pair's life requires.
const (
	maskInit = 0x39
	maskRTR  = 0x129181
	maskRTS  = 0x12e01
)

func (c *Context) modifyQP(req abi.ModifyQP) error {
	q := c.qps[req.QPHandle]
	if q == nil {
		return syscall.ENOENT
	}
	switch to := req.QPState; {
	case to == abi.StateInit && q.state <= abi.StateInit && req.AttrMask == maskInit && req.PortNum == 1:
		if q.access = req.QPAccessFlags; q.access&^abi.AccessRemoteWrite != 0 {
			c.host.fault("queue pair %#x lets its peer do more than write: %#x", q.number, q.access)
		}
	case to == abi.StateRTR && q.state == abi.StateInit && req.AttrMask == maskRTR && req.Dest.PortNum == 1:
		if req.PathMTU < 1 || req.PathMTU > 5 || !c.host.InfiniBand && req.Dest.IsGlobal == 0 {
			return syscall.EINVAL
		}
		q.peer, q.path, q.recvPSN = req.DestQPNum, req.Dest, req.RQPSN
	case to == abi.StateRTS && q.state == abi.StateRTR && req.AttrMask == maskRTS:
		q.retries, q.rnrRetries, q.sendPSN = req.RetryCnt, req.RNRRetry, req.SQPSN
	case to == abi.StateError && req.AttrMask == abi.MaskState:
		q.fail()
	default:
		return syscall.EINVAL
	}
	q.state = req.QPState
	return nil
}

func (c *Context) destroyQP(handle uint32) error {
	q := c.qps[handle]
	if q == nil {
		return syscall.ENOENT
	}
	c.host.pinned -= q.pinned
	q.rung = uint16(q.executed) // so that a retry finds nothing to do
	delete(c.qps, handle)
	delete(c.host.qps, q.number)
	return nil
}
