package fleet

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os/exec"
	"strconv"
	"strings"

	"github.com/lnetgo/lnetgo/cmd/lnet/internal/targets"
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
	hosts, err := targets.ExpandNames(getenv("SLURM_STEP_NODELIST"), targets.Max)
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
