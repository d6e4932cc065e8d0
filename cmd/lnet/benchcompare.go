package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/lnetgo/lnetgo/bench"
)

func newCompareCommand() *cobra.Command {
	var asJSON bool
	var least float64
	cmd := &cobra.Command{
		Use:   "compare OLD NEW",
		Short: "Compare two saved results",
		Long: `Compare sets two files from "lnet bench --json" side by side, and says of each
change whether it exceeds the noise of the two runs.`,
		Example: "  lnet bench compare before.json after.json --fail-below 95%",
		Args:    operands(2, 2, "two files of results, the old and the new"),
		RunE: func(cmd *cobra.Command, args []string) error {
			before, beforeErr := readReport(args[0])
			after, afterErr := readReport(args[1])
			if err := cmp.Or(beforeErr, afterErr); err != nil {
				return withStatus(exitUsage, err)
			}
			changes := bench.Compare(before, after)
			if asJSON {
				return errors.Join(printJSON(cmd.OutOrStdout(), map[string]any{"changes": changes}), checkChanges(changes, least))
			}
			return errors.Join(bench.WriteChanges(cmd.OutOrStdout(), changes), checkChanges(changes, least))
		},
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print the comparison as JSON")
	cmd.Flags().Var(parsedFlag(&least, "PERCENT", parsePercent), "fail-below", "exit 1 if a new rate is below this share of the old, partial or missing")
	return cmd
}

func readReport(path string) (*bench.Report, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	report, err := bench.ReadReport(file)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return report, nil
}

func parsePercent(text string) (float64, error) {
	number, marked := strings.CutSuffix(strings.TrimSpace(text), "%")
	percent, err := strconv.ParseFloat(number, 64)
	if !marked || err != nil || !(percent > 0) {
		return 0, errors.New("write a percentage of the old rate, such as 95%")
	}
	return percent / 100, nil
}

func checkChanges(changes []bench.Change, least float64) error {
	failed := 0
	for _, c := range changes {
		if least > 0 && c.Old != nil && (c.New == nil || c.New.Partial || c.New.MessagesPerSecond < least*c.Old.MessagesPerSecond) {
			failed++
		}
	}
	if failed > 0 {
		return fmt.Errorf("%d of %d measurements are below %g%% of the old rate, partial or missing", failed, len(changes), 100*least)
	}
	return nil
}
