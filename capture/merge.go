package capture

import (
	"fmt"
	"io"
	"slices"
)

// MaxInputs is the most captures that Merge takes. Each has buffers of a few MiB.
const MaxInputs = 256

// Input is one capture. Its name appears in errors and warnings.
type Input struct {
	Name string
	io.Reader
}

// Decode reads a pcap or pcapng capture, which may be gzipped, and calls visit,
// unless nil, for each event. It takes Ethernet, VLAN, Linux cooked, loopback and
// raw IP packets, and finds socklnd on any TCP port.
//
// A capture that is cut off or damaged yields what comes before, and a warning
// in the Summary. Decode fails with ErrNotCapture, or with the error of r or of
// visit; after those two the Summary still tells of what was read.
func Decode(r io.Reader, visit func(*Event) error) (*Summary, error) {
	return Merge([]Input{{Reader: r}}, Filter{}, visit)
}

// Merge is Decode for several captures, whose packets it takes and numbers in the
// order of their times. What two of them hold is reported once.
func Merge(inputs []Input, f Filter, visit func(*Event) error) (*Summary, error) {
	if len(inputs) > MaxInputs {
		return nil, fmt.Errorf("%d captures are more than the %d that can be merged; join them with mergecap first", len(inputs), MaxInputs)
	}
	files := make([]*openInput, len(inputs))
	for i, input := range inputs {
		file := &openInput{name: input.Name, reader: stickyReader{source: input.Reader}}
		var err error
		if file.source, err = openSource(&file.reader); file.reader.err != nil {
			return new(Summary), file.named(file.reader.err)
		} else if err != nil {
			return nil, file.named(err)
		}
		files[i] = file
	}
	d := newDecoder(visit, f)
	var queue []*openInput // by the time of their next packets
	for _, file := range files {
		if file.advance(d) {
			queue = append(queue, file)
		}
	}
	slices.SortStableFunc(queue, func(a, b *openInput) int { return a.next.time.Compare(b.next.time) })
	for len(queue) > 0 && d.err == nil {
		p := &queue[0].next
		d.advanceClock(p.time)
		if d.handlePacket(p); d.err != nil || !queue[0].advance(d) {
			queue = queue[1:]
			continue
		}
		for i := 1; i < len(queue) && queue[i].next.time.Before(queue[i-1].next.time); i++ {
			queue[i-1], queue[i] = queue[i], queue[i-1]
		}
	}
	summary := d.finish()
	for _, file := range files {
		if file.damage != nil {
			summary.warnf("%v", file.named(file.damage))
		}
	}
	return summary, d.err
}

type openInput struct {
	name    string
	reader  stickyReader
	source  packetSource
	next    packet
	packets int
	damage  error
}

func (f *openInput) named(err error) error {
	if f.name == "" {
		return err
	}
	return fmt.Errorf("%s: %w", f.name, err)
}

// advance reads the next packet, and reports whether there is one.
func (f *openInput) advance(d *decoder) bool {
	switch err := f.source.next(&f.next); {
	case err == nil:
		f.packets++
		return true
	case f.reader.err != nil:
		d.err = f.named(f.reader.err)
	case err == io.ErrUnexpectedEOF:
		f.damage = fmt.Errorf("the capture is cut off (truncated) after packet %d", f.packets)
	case err != io.EOF:
		f.damage = fmt.Errorf("the capture is damaged after packet %d, so the rest is left out: %w", f.packets, err)
	}
	return false
}
