package kernel

import (
	"context"
	"errors"
	"fmt"
	"math"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/lnetgo/lnetgo/wire"
)

// ErrNoPing means that lnetctl did not try, so that nothing is known of the peer.
var ErrNoPing = errors.New("lnetctl could not ping")

// The releases nest and quote these lines differently, and print a failure on either output.
var (
	listedNID   = regexp.MustCompile(`(?m)^\s*-\s+nid: (\S+)`)
	pingFailure = regexp.MustCompile(`failed to ping \S+: ([^'"]*)`)
)

// Ping has the kernel ping nid, as "lnetctl ping" does, and returns the NIDs that the peer lists.
func Ping(ctx context.Context, nid wire.NID) ([]wire.NID, error) {
	seconds := 120.0 // More makes the kernel take its default.
	if deadline, ok := ctx.Deadline(); ok {
		seconds = min(seconds, max(math.Ceil(time.Until(deadline).Seconds()), 1))
	}
	nids, err := ping(ctx, "--timeout", strconv.Itoa(int(seconds)), nid.String())
	if errors.Is(err, ErrNoPing) { // Lustre 2.16 refuses any timeout.
		return ping(ctx, nid.String())
	}
	return nids, err
}

func ping(ctx context.Context, words ...string) (nids []wire.NID, _ error) {
	var out []byte
	ended := make(chan error, 1)
	go func() {
		var err error
		out, err = lnetctl(ctx, append([]string{"ping"}, words...)...).CombinedOutput()
		ended <- err
	}()
	var err error
	select {
	case err = <-ended:
	case <-ctx.Done(): // No signal ends lnetctl before the kernel gives up.
	}
	if ctx.Err() != nil {
		return nil, ctx.Err()
	} else if failure := pingFailure.FindSubmatch(out); failure != nil {
		return nil, errors.New(strings.ToLower(strings.Join(strings.Fields(string(failure[1])), " ")))
	}
	for _, match := range listedNID.FindAllSubmatch(out, -1) {
		if nid, err := wire.ParseNID(string(match[1])); err == nil && nid != wire.LoopbackNID() {
			nids = append(nids, nid)
		}
	}
	if text := strings.Join(strings.Fields(string(out)), " "); nids == nil && text == "" && err != nil {
		return nil, fmt.Errorf("%w: %w", ErrNoPing, err)
	} else if nids == nil {
		return nil, fmt.Errorf("%w: %.200s", ErrNoPing, text)
	}
	return nids, nil
}
