package main

import (
	"errors"
	"math"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/lnetgo/lnetgo/bench"
	"github.com/lnetgo/lnetgo/cmd/lnet/internal/fleet"
	"github.com/lnetgo/lnetgo/cmd/lnet/internal/targets"
)

type benchCommand struct {
	*nodeFlags
	benchOutput
	process

	spec     bench.Spec
	ops      []bench.Op
	sizes    []int
	depths   []int
	count    int
	workers  int
	allRails bool
	listen   bool

	from, to         []string
	distribute, span int
	allPairs         bool
}

func newBenchCommand() *cobra.Command {
	b := benchCommand{workers: 1, spec: bench.Spec{Time: 3 * time.Second, Warmup: 200 * time.Millisecond}}
	cmd := &cobra.Command{
		Use:   "bench [TARGET...]",
		Short: "Measure bandwidth, message rate and latency",
		Long: `Bench loads nodes that run "lnet serve" or, with --selftest, Lustre nodes that have
the lnet_selftest module loaded. With no NID it starts a peer of its own on the
loopback or, under srun, has each task load the next.

A put moves data to the target (selftest's write) and a get from it (its read).
A message counts once its ACK or REPLY is back, and latency is that round trip.
Every combination of --op, --size and --depth is measured in turn.`,
		Example: `  lnet bench
  lnet bench 192.0.2.1@o2ib --op put,get --size 4K-1M --html report.html
  lnet bench 192.0.2.1@tcp --size 64 --depth 1 --busy-poll
  lnet bench 192.0.2.1@tcp --selftest --verify --fail-below 1G
  lnet bench --from '192.0.2.[10-17]@o2ib' --to '192.0.2.[1-2]@o2ib' --distribute 4:1
  srun -N 16 --ntasks-per-node=1 lnet bench --networks 'o2ib(ib0)'`,
		Args: operands(0, unlimited, ""),
		RunE: b.run,
	}
	b.nodeFlags = addNodeFlags(cmd, oneShot, pingTimeout, "give up on a target that is silent this long")
	addTargetsFlag(cmd)
	fs := cmd.Flags()
	fs.Var(listFlag(&b.ops, "put|get|ping", parseOp), "op", "the operations (put)")
	fs.Var(sweepFlag(&b.sizes, parseMessageSize), "size", "payload sizes, such as 64,4K; 4K-1M doubles (1M)")
	fs.Var(sweepFlag(&b.depths, parseDepth), "depth", "messages in flight to each target, such as 1,8 or 1-64 (8; ping 1)")
	fs.VarP(durationFlag(&b.spec.Time), "time", "t", "the length of each measurement")
	fs.VarP(countFlag(&b.count, 1, math.MaxInt), "count", "c", "end each measurement after N messages, not after a time")
	fs.Var(durationFlag(&b.spec.Warmup), "warmup", "an uncounted run before each measurement")
	fs.Var(parsedFlag(&b.spec.Rate, "N", parseOfferedRate), "rate", "offer N messages per second, and time each from when it was due")
	fs.BoolVar(&b.spec.Duplex, "duplex", false, "put and get at once")
	fs.VarP(countFlag(&b.workers, 1, 4096), "workers", "P", "parallel workers, each with its own connections")
	fs.BoolVar(&b.spec.Verify, "verify", false, "check every byte")
	fs.BoolVar(&b.spec.OneRail, "one-rail", false, "use only the NID named, although its node has others")
	fs.BoolVar(&b.allRails, "all-rails", false, "add a local NI for each NID that the targets list")
	fs.BoolVar(&b.listen, "listen", false, "run a full node, which a kernel treats as Multi-Rail; the NIDs must be free")
	fs.BoolVar(&b.spec.Selftest, "selftest", false, "load the targets' lnet_selftest service")
	fs.StringArrayVar(&b.from, "from", nil, "selftest nodes to act as clients, as a list of `NIDS`")
	fs.StringArrayVar(&b.to, "to", nil, "selftest nodes to act as their servers, as a list of `NIDS`")
	fs.Var(&funcFlag{kind: "D:S", standard: "1:1", set: b.setDistribution}, "distribute", "each D clients use the next S servers")
	fs.BoolVar(&b.allPairs, "all-pairs", false, "under srun, have each task load every other in turn")
	b.benchOutput.addFlags(cmd)
	b.process.addFlags(cmd)
	cmd.MarkFlagsRequiredTogether("from", "to")
	for _, pair := range [][]string{{"time", "count"}, {"one-rail", "all-rails"}, {"duplex", "op"}} {
		cmd.MarkFlagsMutuallyExclusive(pair...)
	}
	cmd.AddCommand(newCompareCommand(), newEndSessionCommand())
	return cmd
}

func parseOp(text string) (bench.Op, error) {
	switch op := bench.Op(strings.ToLower(strings.TrimSpace(text))); op {
	case bench.Put, bench.Get, bench.Ping:
		return op, nil
	}
	return "", errors.New("use put (data to the target, selftest's write), get (its read) or ping")
}

func parseDepth(text string) (int, error) { return parseCount(text, 1, bench.MaxDepth) }

func parseOfferedRate(text string) (float64, error) {
	rate, err := strconv.ParseFloat(text, 64)
	if err != nil || !(rate > 0) {
		return 0, errors.New("write a number of messages a second above zero")
	}
	return rate, nil
}

func (b *benchCommand) setDistribution(text string) error {
	clients, servers, _ := strings.Cut(text, ":")
	var clientsErr, serversErr error
	b.distribute, clientsErr = parseCount(clients, 1, targets.Max)
	b.span, serversErr = parseCount(servers, 1, targets.Max)
	if clientsErr != nil || serversErr != nil {
		return errors.New("write two counts, such as 4:1")
	}
	return nil
}

func (b *benchCommand) run(cmd *cobra.Command, args []string) error {
	targets, err := b.readNIDs(cmd, args)
	if err != nil {
		return err
	}
	grouped := len(b.from) > 0
	var job *fleet.Job
	if len(targets) == 0 && !grouped {
		if job, err = fleet.FromSlurm(os.Getenv); err != nil {
			return withStatus(exitUsage, err)
		}
	}
	switch {
	case grouped && (len(targets) > 0 || b.workers > 1):
		return usagef("with --from and --to, give no other NID and no --workers")
	case !grouped && b.distribute > 0:
		return usagef("--distribute needs --from and --to")
	case job == nil && b.allPairs:
		return usagef("--all-pairs is for a run under srun, with no NID")
	case b.listen && b.workers > 1:
		return usagef("a full node is one worker; use --conns-per-peer for more connections")
	}
	restore, err := b.prepare()
	if err != nil {
		return err
	}
	defer restore()
	if grouped || b.spec.Selftest {
		defer outliveTerminal(cmd)()
	}
	switch {
	case grouped:
		return b.runGroup(cmd)
	case job != nil:
		return b.runFleet(cmd, job)
	case len(targets) == 0:
		return b.runAlone(cmd)
	}
	return b.runAgainst(cmd, targets)
}
