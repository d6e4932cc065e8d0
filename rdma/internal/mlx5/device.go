//go:build linux && (amd64 || arm64)

package mlx5

import (
	"errors"
	"fmt"
	"math"
	"math/bits"
	"os"
	"sync"

	"github.com/lnetgo/lnetgo/internal/mem"
	"github.com/lnetgo/lnetgo/rdma/internal/abi"
	"github.com/lnetgo/lnetgo/rdma/internal/kernel"
	"github.com/lnetgo/lnetgo/rdma/internal/provider"
	"github.com/lnetgo/lnetgo/rdma/internal/uverbs"
)

// A UAR is 4 KiB of write-only registers.
const (
	uarSize      = 4096
	armRegister  = 0x20
	sendRegister = 0x800 // the first of registersPerUAR, BFRegSize apart

	registersPerUAR       = 4
	usableRegistersPerUAR = 2 // the others are not handed to programs
)

// What we ask for on a kernel that deals out send registers itself.
const (
	staticRegisters    = 16
	dedicatedRegisters = 4
)

type device struct {
	x    *uverbs.Context
	node int
	caps abi.MLX5ContextResp

	pages []kernel.Mapping // of UARs
	// Since Linux 5.7 we allocate one uncached UAR, name it by its page id, and
	// share its first send register. Before that the context comes with UARs, and
	// the kernel gives each queue pair the index of a register.
	dynamic bool
	pageID  uint32
	arm     register
	send    []register
}

// Open is a provider.Open.
func Open(x *uverbs.Context, node int) (provider.Device, error) {
	d := &device{x: x, node: node}
	request := abi.MLX5Context{
		TotalNumBfregs:      uint32(max(staticRegisters, os.Getpagesize()/uarSize*usableRegistersPerUAR)),
		NumLowLatencyBfregs: dedicatedRegisters,
		MaxCQEVersion:       1,
		LibCaps:             abi.MLX5Lib4KUAR | abi.MLX5LibDynamicUAR,
	}
	var pdNumber [4]byte // The driver requires room for it, though we do not use it.
	err := x.Init(uverbs.Driver{In: abi.Bytes(&request), Out: abi.Bytes(&d.caps)}, uverbs.Driver{Out: pdNumber[:]})
	if err != nil {
		return nil, err
	}
	if int(d.caps.MaxSQDescSz) < maxEntryBlocks*blockSize {
		return nil, fmt.Errorf("the adapter's send entries, of %d bytes, are too small", d.caps.MaxSQDescSz)
	}
	if d.dynamic = d.caps.TotBfregs == 0; d.dynamic {
		err = d.allocUAR()
	} else {
		err = d.mapStaticUARs()
	}
	if err != nil {
		return nil, errors.Join(err, d.Close())
	}
	d.arm.init(d.pages[0], armRegister, 0)
	return d, nil
}

func (d *device) allocUAR() error {
	c := d.x.Begin(abi.MLX5ObjectUAR, abi.MLX5MethodUARAlloc)
	defer d.x.End(c)
	c.Object(abi.MLX5AttrUARHandle, 0)
	c.Const(abi.MLX5AttrUARType, abi.MLX5UARUncached)
	offset := abi.At[int64](c.Out(abi.MLX5AttrUAROffset, 8))
	length := abi.At[uint32](c.Out(abi.MLX5AttrUARLength, 4))
	pageID := abi.At[uint32](c.Out(abi.MLX5AttrUARPage, 4))
	if err := d.x.Do(c); err != nil {
		return fmt.Errorf("allocate a doorbell page: %w", err)
	}
	if *pageID > math.MaxUint16 { // Truncated, it would name another program's page.
		return fmt.Errorf("doorbell page %d is beyond those that a completion queue can name", *pageID)
	}
	page, err := d.x.Map(*offset, int(*length), true)
	if err != nil {
		return err
	}
	d.pages, d.pageID, d.send = []kernel.Mapping{page}, *pageID, make([]register, 1)
	d.send[0].init(page, sendRegister, 0)
	return nil
}

func (d *device) mapStaticUARs() error {
	pageSize, perPage := os.Getpagesize(), max(1, int(d.caps.NumUarsPerPage))
	uars := int(d.caps.TotBfregs) / usableRegistersPerUAR
	if uars < perPage {
		return fmt.Errorf("the kernel gave only %d doorbell registers", d.caps.TotBfregs)
	}
	for i := range uars / perPage {
		// The offset, in pages, is a command and an index.
		page, err := d.x.Map(int64((abi.MLX5MapUncached<<8|i)*pageSize), pageSize, true)
		if err != nil {
			page, err = d.x.Map(int64((abi.MLX5MapRegular<<8|i)*pageSize), pageSize, true)
		}
		if err != nil {
			return err
		}
		d.pages = append(d.pages, page)
	}
	size := int(d.caps.BFRegSize)
	d.send = make([]register, len(d.pages)*perPage*registersPerUAR)
	for i := range d.send {
		uar, half := i/registersPerUAR, size/2
		if i == 0 { // Any number of queue pairs may share this register.
			half = 0
		}
		d.send[i].init(d.pages[uar/perPage], uar%perPage*uarSize+sendRegister+i%registersPerUAR*size, half)
	}
	return nil
}

func (d *device) Limits() provider.Limits {
	return provider.Limits{
		// The 16-bit counters must be able to tell a full ring from an empty one.
		MaxSends:  int(min(d.caps.MaxSendWqebb, 1<<15)) / maxEntryBlocks,
		MaxRecvs:  int(min(d.caps.MaxRecvWR, 1<<15)),
		MaxInline: maxInline,
		MaxCQ:     int(d.x.Attr.MaxCQE),
		Windows:   d.x.Attr.DeviceCapFlags&abi.CapWindowType2B != 0,
		// Some processors reach line rate only with relaxed ordering. It is safe because
		// we read data only after its completion, which is still written after the data.
		Relaxed: d.x.OptionalAccess,
	}
}

func (d *device) Close() (err error) {
	for _, page := range d.pages {
		err = errors.Join(err, page.Unmap())
	}
	return err
}

// A record is the doorbell record of a queue: two words that the adapter reads.
type record [2]uint32

// allocRing returns the memory of a ring, with its record on a cache line behind it.
func (d *device) allocRing(size int) (*mem.Pages, *record, error) {
	const cacheLine = 128
	at := (size + cacheLine - 1) &^ (cacheLine - 1)
	pages, err := mem.AllocResident(at+cacheLine, d.node)
	if err != nil {
		return nil, nil, err
	}
	return pages, abi.At[record](pages.Bytes()[at:]), nil
}

// pinnedByRing counts the pages of a ring, and the page of its record, which the
// kernel pins apart.
func pinnedByRing(size int) int {
	page := os.Getpagesize()
	return (size+page-1)/page*page + page
}

// A register takes doorbells. One of a static UAR has two halves that take turns.
type register struct {
	page   kernel.Mapping
	toggle int // the distance between the halves, or 0

	mu     sync.Mutex // needed only with a toggle
	offset int
}

func (r *register) init(page kernel.Mapping, offset, toggle int) {
	r.page, r.offset, r.toggle = page, offset, toggle
}

// ring stores v in a word of a record, then the doorbell, as it is, in the register.
func (r *register) ring(word *uint32, v uint32, doorbell uint64) {
	if r.toggle != 0 {
		r.mu.Lock()
	}
	ringDoorbell(word, bigEndian(v), abi.At[uint64](r.page.Bytes[r.offset:]), doorbell)
	if r.page.Trap != nil {
		r.page.Trap(r.offset, doorbell)
	}
	if r.toggle != 0 {
		r.offset ^= r.toggle
		r.mu.Unlock()
	}
}

func bigEndian(v uint32) uint32 { return bits.ReverseBytes32(v) }

// powerOfTwo rounds n, at least 1, up.
func powerOfTwo(n uint32) uint32 { return 1 << bits.Len32(n-1) }
