package fleet

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os/exec"
	"strconv"
	"strings"

	"github.com/lnetgo/lnetgo/wire"
)

// Job is this process's place in a launch on many hosts.
type Job struct {
	ID    string // tells this launch from others
	Rank  int
	Hosts []string // one a rank; rank 0 leads
	// Port is free for the ranks' LNet nodes, as far as can be told.
	Port int

	leader string // the address of rank 0, once it is known
}

const maxHosts = 1 << 16

// FromSlurm returns the job step that srun has started, or nil if this process is
// not one of several tasks.
func FromSlurm(getenv func(string) string) (*Job, error) {
	number := func(name string) int {
		n, _ := strconv.Atoi(getenv(name)) // unset counts as zero
		return n
	}
	tasks := number("SLURM_STEP_NUM_TASKS")
	if tasks < 2 || getenv("SLURM_PTY_PORT") != "" { // the shell of srun --pty has its step's variables
		return nil, nil
	}
	hosts, err := expandHosts(getenv("SLURM_STEP_NODELIST"))
	if err != nil {
		return nil, fmt.Errorf("SLURM_STEP_NODELIST: %w", err)
	}
	rank := number("SLURM_PROCID")
	if tasks != len(hosts) || rank < 0 || rank >= tasks {
		return nil, fmt.Errorf("%d tasks on %d hosts; start one on each, with srun --ntasks-per-node=1", tasks, len(hosts))
	}
	// Steps that share hosts get different ports, below the ephemeral range.
	const firstPort, ports = 20000, 5000
	spread := uint(number("SLURM_JOB_ID"))*16 + uint(number("SLURM_STEP_ID"))
	return &Job{
		ID: getenv("SLURM_JOB_ID") + "." + getenv("SLURM_STEP_ID"), Rank: rank, Hosts: hosts,
		Port: firstPort + 2*int(spread%ports),
	}, nil
}

// Address returns where a rank's host is reached. That is its NodeAddr, which a site
// may set to something else than its name. Without scontrol it is the name.
func (j *Job) Address(ctx context.Context, rank int) string {
	ctx, cancel := context.WithTimeout(ctx, JoinTimeout/2)
	defer cancel()
	out, _ := exec.CommandContext(ctx, "scontrol", "--oneliner", "show", "node", j.Hosts[rank]).Output()
	for field := range strings.FieldsSeq(string(out)) {
		if address, found := strings.CutPrefix(field, "NodeAddr="); found {
			return address
		}
	}
	return j.Hosts[rank]
}

// neighbour returns a NID, on tcp, that leads this rank to the others' network.
func (j *Job) neighbour(ctx context.Context) (wire.NID, error) {
	var errs []error
	for rank := range min(len(j.Hosts), 4) { // a sick host may have no address
		if rank == j.Rank {
			continue
		}
		address := j.Address(ctx, rank)
		if rank == 0 {
			j.leader = address
		}
		addrs, err := net.DefaultResolver.LookupNetIP(ctx, "ip", address)
		if err == nil {
			return wire.NIDFromAddr(wire.MakeNet(wire.TCP, 0), addrs[0]), nil
		}
		errs = append(errs, err)
	}
	return wire.NID{}, errors.Join(errs...)
}

// expandHosts expands a Slurm host list, such as "a,r[1-2]n[08-10,12]".
func expandHosts(list string) ([]string, error) {
	var hosts []string
	names := []string{""}
	for rest := list + ","; rest != ""; {
		at := strings.IndexAny(rest, ",[")
		suffixes, mark := []string{""}, rest[at]
		text := rest[:at]
		if rest = rest[at+1:]; mark == '[' {
			ranges, after, closed := strings.Cut(rest, "]")
			if suffixes = expandRanges(ranges); !closed || suffixes == nil {
				return nil, fmt.Errorf("%q has a bad range", list)
			}
			rest = after
		}
		if len(hosts)+len(names)*len(suffixes) > maxHosts {
			return nil, fmt.Errorf("%q has over %d hosts", list, maxHosts)
		}
		var longer []string
		for _, name := range names {
			for _, suffix := range suffixes {
				longer = append(longer, name+text+suffix)
			}
		}
		if names = longer; mark == ',' {
			if names[0] == "" {
				return nil, fmt.Errorf("%q has an empty name", list)
			}
			hosts, names = append(hosts, names...), []string{""}
		}
	}
	return hosts, nil
}

// expandRanges returns nil for bad or oversized ones.
func expandRanges(ranges string) (numbers []string) {
	for item := range strings.SplitSeq(ranges, ",") {
		first, last, ranged := strings.Cut(item, "-")
		if !ranged {
			last = first
		}
		low, lowErr := strconv.ParseUint(first, 10, 32)
		high, highErr := strconv.ParseUint(last, 10, 32)
		if lowErr != nil || highErr != nil || low > high || len(first) > 10 || uint64(len(numbers))+high-low >= maxHosts {
			return nil
		}
		for n := low; n <= high; n++ {
			numbers = append(numbers, fmt.Sprintf("%0*d", len(first), n))
		}
	}
	return numbers
}
