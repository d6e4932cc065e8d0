//go:build linux && (amd64 || arm64)

package host

import (
	"errors"
	"fmt"
	"os"
	"syscall"

	"github.com/lnetgo/lnetgo/rdma/internal/kernel"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

// pinAttempts allows for memory that another goroutine unpins between a refusal
// and our look at the total.
const pinAttempts = 4

// pin calls f, which pins about size bytes. The kernel gives the same errno for the
// memlock limit as for an adapter that is out of resources, so the limit is blamed
// only if the process has reached it.
func (d *device) pin(size int, f func() error) (err error) {
	k := d.stack.kernel
	for range pinAttempts {
		if err = f(); !errors.Is(err, syscall.ENOMEM) && !errors.Is(err, syscall.EPERM) {
			return err
		}
		limit := k.MemlockLimit()
		if limit == kernel.Unlimited {
			break
		}
		// A buffer can reach into one more page at each end.
		if pinned, known := k.PinnedBytes(); !known || pinned+uint64(size+2*os.Getpagesize()) > limit {
			return &verbs.HostError{Kind: verbs.ErrMemlock, Cure: verbs.MemlockCure,
				Detail: fmt.Sprintf("%s cannot pin more memory under a limit of %d KiB", d.entry.Name, limit>>10)}
		}
	}
	return fmt.Errorf("%w; the memlock limit is not the cause, so see what the kernel's log (dmesg) says of %s", err, d.entry.Name)
}

// QueueBytes implements verbs.QueuePinner.
func (d *device) QueueBytes(config verbs.QPConfig, cqEntries int) int {
	return d.provider.CQBytes(cqEntries) + d.provider.QPBytes(qpSpec(config, 0))
}
