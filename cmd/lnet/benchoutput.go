package main

import (
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/lnetgo/lnetgo/bench"
	"github.com/lnetgo/lnetgo/internal/units"
)

// benchOutput adds the check that a benchmark's results must pass.
type benchOutput struct {
	output
	floor floor
}

func (o *benchOutput) addFlags(cmd *cobra.Command) {
	o.output.addFlags(cmd)
	cmd.Flags().Var(parsedFlag(&o.floor, "RATE", parseFloor), "fail-below", "exit 1 if any pair of nodes is slower: 10G (bytes per second) or 50000msg/s")
}

// announce names a measurement, and returns what prints its progress.
func (o *benchOutput) announce(cmd *cobra.Command, spec bench.Spec) func(bench.Sample) {
	work := fmt.Sprintf("%s %s (%s)", spec.Op, units.Size(int64(spec.Size)), spec.Op.Direction())
	switch {
	case spec.Op == bench.Ping:
		work = string(spec.Op)
	case spec.Duplex:
		work = "put and get " + units.Size(int64(spec.Size))
	}
	o.say(cmd, fmt.Sprintf("%s, depth %d", work, spec.Depth))
	return func(s bench.Sample) { o.say(cmd, s.String()) }
}

func (o *benchOutput) write(cmd *cobra.Command, report *bench.Report, asJSON bool) error {
	errs := []error{o.print(cmd, report, report.WriteTable, asJSON)}
	for _, result := range report.Results {
		errs = append(errs, o.floor.check(result))
	}
	return errors.Join(errs...)
}

// floor is the least rate that passes. The zero value passes everything.
type floor struct {
	rate       float64
	inMessages bool
}

func parseFloor(text string) (floor, error) {
	text = strings.TrimSuffix(strings.TrimSpace(text), "/s")
	if count, inMessages := strings.CutSuffix(text, "msg"); inMessages {
		if rate, err := strconv.ParseFloat(strings.TrimSpace(count), 64); err == nil && rate > 0 {
			return floor{rate, true}, nil
		}
	} else if size, err := units.ParseSize(text); err == nil && size > 0 {
		return floor{rate: float64(size)}, nil
	}
	return floor{}, errors.New("write bytes a second, such as 10G or 800MiB/s, or messages, such as 50000msg/s")
}

func (f floor) check(result bench.Result) error {
	show := units.Rate
	if f.inMessages {
		show = func(rate float64) string { return units.Count(rate, "msg/s") }
	} else if result.Size == 0 { // a sweep's pings have no bandwidth
		return nil
	}
	var errs []error
	for _, pair := range result.Pairs {
		rate := pair.BytesPerSecond
		if f.inMessages {
			rate = pair.MessagesPerSecond
		}
		if rate < f.rate {
			errs = append(errs, fmt.Errorf("%s %s, depth %d, %s to %s: %s is below %s",
				result.Op, units.Size(int64(result.Size)), result.Depth, pair.From, pair.To, show(rate), show(f.rate)))
		}
	}
	return errors.Join(errs...)
}
