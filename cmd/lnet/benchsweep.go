package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/lnetgo/lnetgo/bench"
	"github.com/lnetgo/lnetgo/wire"
)

// sweepFlag collects a list in which LOW-HIGH stands for LOW, twice that, and so on.
func sweepFlag(values *[]int, parse func(string) (int, error)) *funcFlag {
	return &funcFlag{kind: "LIST", set: func(text string) error {
		for item := range strings.SplitSeq(text, ",") {
			first, last, ranged := strings.Cut(item, "-")
			if !ranged || first == "" {
				first, last = item, item
			}
			low, lowErr := parse(first)
			high, highErr := parse(last)
			if err := cmp.Or(lowErr, highErr); err != nil {
				return err
			}
			if low > high {
				return fmt.Errorf("the range %s runs backwards", item)
			}
			for v := low; v < high; v = max(2*v, 1) {
				*values = append(*values, v)
			}
			*values = append(*values, high)
		}
		return nil
	}}
}

func orDefault[T any](list []T, standard T) []T {
	if len(list) == 0 {
		return []T{standard}
	}
	return list
}

// sweep returns every measurement, once check has passed them all.
func (b *benchCommand) sweep(targets []wire.NID, check func(bench.Spec) error) ([]bench.Spec, error) {
	spec := b.spec
	spec.Targets, spec.Timeout = targets, b.timeout
	if b.count > 0 {
		spec.Time, spec.Count = 0, int64(b.count)
	} else if spec.Time == 0 {
		return nil, usagef("--time must be above zero")
	}
	var specs []bench.Spec
	for _, spec.Op = range orDefault(b.ops, bench.Put) {
		sizes, depths := orDefault(b.sizes, wire.MTU), orDefault(b.depths, 8)
		spec.Verify = b.spec.Verify && (spec.Op != bench.Ping || len(b.ops) == 1) // a sweep's pings have nothing to check
		if spec.Op == bench.Ping {
			sizes, depths = []int{0}, orDefault(b.depths, 1)
		}
		for _, spec.Size = range sizes {
			for _, spec.Depth = range depths {
				if err := check(spec); err != nil {
					return nil, withStatus(exitUsage, err)
				}
				specs = append(specs, spec)
			}
		}
	}
	if !slices.ContainsFunc(specs, func(s bench.Spec) bool { return s.Size > 0 }) {
		if b.floor.rate > 0 && !b.floor.inMessages {
			return nil, usagef("these messages carry no data, so give --fail-below in messages, such as 50000msg/s")
		} else if slices.Max(orDefault(b.sizes, 0)) > 0 {
			return nil, usagef("a ping has no size; use --op put or get")
		}
	}
	return specs, nil
}

func (b *benchCommand) checkSpec(spec bench.Spec) error { return spec.Validate(b.workers) }

// A measure runs the spec at that index of the sweep.
type measure func(ctx context.Context, index int, spec bench.Spec) ([]bench.Result, error)

// measureAll runs the sweep until it ends or no pair works, and reports either way.
func (b *benchCommand) measureAll(cmd *cobra.Command, specs []bench.Spec, measure measure) error {
	if err := b.checkHTMLPath(); err != nil {
		return err
	}
	report := bench.NewReport()
	report.Environment.Version, report.Environment.Command = cmd.Root().Version, os.Args
	var err error
	for i, spec := range specs {
		spec.Progress = b.announce(cmd, spec)
		results, failure := measure(cmd.Context(), i, spec)
		report.Results, err = append(report.Results, results...), cmp.Or(err, failure)
		works := len(results) > 0 && slices.ContainsFunc(results[0].Pairs, func(p bench.Pair) bool { return p.Error == "" })
		if failure != nil && (!works || cmd.Context().Err() != nil) {
			err = failure
			break
		}
	}
	if errors.Is(err, context.Canceled) {
		err = errors.New("interrupted")
	}
	if len(report.Results) == 0 {
		return err
	}
	return errors.Join(err, b.write(cmd, report, b.json))
}
