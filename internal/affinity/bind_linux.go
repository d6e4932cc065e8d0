package affinity

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"strconv"

	"golang.org/x/sys/unix"
)

// Bind keeps every thread, present and future, on the CPUs. Memory that they touch
// first then comes from those CPUs' NUMA node.
func Bind(cpus []int) error {
	var wanted unix.CPUSet
	for _, cpu := range cpus {
		wanted.Set(cpu)
	}
	// A thread that starts meanwhile may inherit the old set, so go round again.
	for done := make(map[string]bool); ; {
		threads, err := os.ReadDir("/proc/self/task")
		if err != nil {
			return err
		}
		before := len(done)
		for _, thread := range threads {
			if !done[thread.Name()] {
				done[thread.Name()] = true
				id, _ := strconv.Atoi(thread.Name())
				if err := unix.SchedSetaffinity(id, &wanted); err != nil && !errors.Is(err, unix.ESRCH) {
					return fmt.Errorf("this process may use none of the CPUs %v: %w", cpus, err)
				}
			}
		}
		if len(done) == before {
			break
		}
	}
	var got unix.CPUSet
	if err := unix.SchedGetaffinity(0, &got); err != nil {
		return err
	}
	runtime.GOMAXPROCS(got.Count())
	return nil
}
