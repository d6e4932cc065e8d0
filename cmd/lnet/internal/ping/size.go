package ping

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/lnetgo/lnetgo/internal/units"
	"github.com/lnetgo/lnetgo/transport"
)

// The buffers of "lnet serve" that take and give data; see docs/benchmarking.md.
const dataPortal, sinkBits, sourceBits = 62, 1, 2

var errNoEcho = errors.New("it answers pings, but a kernel echoes no data; 'lnet doctor' and 'lnet survey' send it large messages")

// echo sends Size bytes along the path of a series, fetches as many, and returns how long that took.
func (p *pinger) echo(ctx context.Context, s *Series, answer transport.PingResult) (time.Duration, error) {
	if !answer.Native {
		return 0, errNoEcho
	}
	ctx, cancel := context.WithTimeout(ctx, p.Timeout)
	defer cancel()
	r := transport.Request{
		Target: s.Target, Source: s.Local, Via: s.Gateway, OnlyTarget: true, NoResend: true,
		Portal: dataPortal, MatchBits: sinkBits, Ack: true,
	}
	if s.Received == 0 { // an empty message waits for discovery, which is not timed
		if _, err := p.node.Put(ctx, r); err != nil {
			return 0, fmt.Errorf("it answers pings, but takes no data; is it 'lnet serve'? %s", err.Error())
		}
	}
	r.Data = make([]byte, p.Size)
	began, way := time.Now(), "to"
	_, err := p.node.Put(ctx, r)
	if err == nil {
		r.MatchBits, r.Ack, r.Exact, way = sourceBits, false, true, "from"
		_, err = p.node.Get(ctx, r)
	}
	if err != nil { // a wrapped cause would be all that is shown
		return 0, fmt.Errorf("small pings pass, but %s %s it did not: %s", units.Size(int64(p.Size)), way, err.Error())
	}
	return time.Since(began), nil
}
