package main

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/lnetgo/lnetgo/bench"
	"github.com/lnetgo/lnetgo/cmd/lnet/internal/survey/report"
	"github.com/lnetgo/lnetgo/internal/textfile"
)

func newCompareCommand() *cobra.Command {
	var asJSON bool
	var least float64
	cmd := &cobra.Command{
		Use:   "compare OLD NEW",
		Short: "Compare two saved results",
		Long: `Compare reads two files from "lnet bench --json", and says whether each change
exceeds the noise of the two runs. Given two files from "lnet survey --json",
it lists what got worse.`,
		Example: "  lnet bench compare before.json after.json --fail-below 95%",
		Args:    operands(2, 2, "two files of results, the old and the new"),
		RunE: func(cmd *cobra.Command, args []string) error {
			before, beforeErr := readSaved(args[0])
			after, afterErr := readSaved(args[1])
			if err := cmp.Or(beforeErr, afterErr); err != nil {
				return withStatus(exitUsage, err)
			}
			switch out := cmd.OutOrStdout(); {
			case before.survey != nil && after.survey != nil:
				return compareSurveys(out, before.survey, after.survey, least, asJSON)
			case before.bench != nil && after.bench != nil:
				return compareBenchmarks(out, before.bench, after.bench, least, asJSON)
			}
			return usagef("one file is a survey and the other a benchmark")
		},
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print the comparison as JSON")
	cmd.Flags().Var(parsedFlag(&least, "PERCENT", parsePercent), "fail-below", "exit 1 if a new rate, of any pair or rail, is below this share of the old, partial or missing")
	return cmd
}

// saved is a file of results, of one kind or the other.
type saved struct {
	bench  *bench.Report
	survey *report.Report
}

func readSaved(path string) (s saved, err error) {
	file, err := os.Open(path)
	if err != nil {
		return s, err
	}
	defer file.Close()
	const most = 1 << 30 // enough for all pairs of 1,000 nodes with two rails
	text, err := io.ReadAll(io.LimitReader(file, most+1))
	if len(text) > most {
		err = fmt.Errorf("a file of results cannot be over %d MiB", most>>20)
	} else if err == nil {
		text = []byte(textfile.Decode(text))
		s.survey, err = report.Parse(text)
	}
	if err == nil && s.survey == nil {
		s.bench, err = bench.ReadReport(bytes.NewReader(text))
	}
	if err != nil {
		return s, fmt.Errorf("%s: %w", path, err)
	}
	return s, nil
}

func compareSurveys(out io.Writer, before, after *report.Report, least float64, asJSON bool) (err error) {
	c := report.Compare(before, after, cmp.Or(least, report.DefaultLeast))
	if least > 0 && (len(c.Worse) > 0 || c.Partial) {
		err = errors.New("the new survey is worse than the old, or partial")
	}
	if asJSON {
		return errors.Join(printJSON(out, c), err)
	}
	return errors.Join(c.WriteText(out), err)
}

func compareBenchmarks(out io.Writer, before, after *bench.Report, least float64, asJSON bool) (err error) {
	changes, failed := bench.Compare(before, after), 0
	for _, c := range changes {
		if least > 0 && c.Below(least) {
			failed++
		}
	}
	if failed > 0 {
		err = fmt.Errorf("%d of %d measurements are below %g%% of the old rate, in all or for a pair, or are partial or missing", failed, len(changes), 100*least)
	}
	if asJSON {
		return errors.Join(printJSON(out, map[string]any{"changes": changes}), err)
	}
	return errors.Join(bench.WriteChanges(out, changes), err)
}

func parsePercent(text string) (float64, error) {
	number, marked := strings.CutSuffix(strings.TrimSpace(text), "%")
	percent, err := strconv.ParseFloat(number, 64)
	if !marked || err != nil || !(percent > 0) {
		return 0, errors.New("write a percentage of the old rate, such as 95%")
	}
	return percent / 100, nil
}
