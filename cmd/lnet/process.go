package main

import (
	"os"
	"runtime/pprof"

	"github.com/spf13/cobra"

	"github.com/lnetgo/lnetgo/internal/affinity"
)

// process is how the two ends of a benchmark run on their hosts.
type process struct {
	cpus        []int
	numaNode    *int
	profilePath string
}

func (p *process) addFlags(cmd *cobra.Command) {
	fs := cmd.Flags()
	fs.Var(parsedFlag(&p.cpus, "LIST", affinity.ParseCPUs), "cpus", "run only on these CPUs, such as 0-3,8")
	fs.Var(parsedFlag(&p.numaNode, "NODE", func(text string) (*int, error) {
		node, err := parseCount(text, 0, 1023)
		return &node, err
	}), "numa", "run only on the CPUs, and so use the memory, of this NUMA node")
	fs.StringVar(&p.profilePath, "cpu-profile", "", "write a Go CPU profile to `FILE`")
	cmd.MarkFlagsMutuallyExclusive("cpus", "numa")
}

// prepare binds the process and starts the profile, which finish ends.
func (p *process) prepare() (finish func(), err error) {
	if p.numaNode != nil {
		if p.cpus, err = affinity.CPUsOfNode(*p.numaNode); err != nil {
			return nil, withStatus(exitHost, err)
		}
	}
	if p.cpus != nil {
		if err := affinity.Bind(p.cpus); err != nil {
			return nil, withStatus(exitHost, err)
		}
	}
	if p.profilePath == "" {
		return func() {}, nil
	}
	file, err := os.Create(p.profilePath)
	if err != nil {
		return nil, withStatus(exitUsage, err)
	}
	return func() { pprof.StopCPUProfile(); file.Close() }, pprof.StartCPUProfile(file)
}
