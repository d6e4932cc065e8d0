package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/spf13/cobra"
)

// output is where the results of a benchmark or a survey go.
type output struct {
	csv, quiet bool
	htmlPath   string
}

func (o *output) addFlags(cmd *cobra.Command) {
	fs := cmd.Flags()
	fs.BoolVar(&o.csv, "csv", false, "print results as CSV")
	fs.StringVar(&o.htmlPath, "html", "", "also write a page of charts to `FILE`")
	fs.BoolVarP(&o.quiet, "quiet", "q", false, "print no progress")
	cmd.MarkFlagsMutuallyExclusive("json", "csv")
}

func (o *output) say(cmd *cobra.Command, line string) {
	if !o.quiet {
		fmt.Fprintln(cmd.ErrOrStderr(), line)
	}
}

// checkHTMLPath finds out before a long run that its page could not be written.
func (o *output) checkHTMLPath() error {
	if o.htmlPath == "" {
		return nil
	}
	if existing, err := os.OpenFile(o.htmlPath, os.O_WRONLY, 0); !errors.Is(err, os.ErrNotExist) {
		existing.Close()
		return withStatus(exitUsage, err)
	}
	trial, err := os.CreateTemp(filepath.Dir(o.htmlPath), ".lnet-bench")
	if err != nil {
		return usagef("cannot write %s: %w", o.htmlPath, errors.Unwrap(err))
	}
	trial.Close()
	return os.Remove(trial.Name())
}

// formats are the ways in which results can be written.
type formats interface {
	WriteJSON(io.Writer) error
	WriteCSV(io.Writer) error
	WriteHTML(io.Writer) error
}

func (o *output) print(cmd *cobra.Command, results formats, write func(io.Writer) error, asJSON bool) error {
	switch {
	case asJSON:
		write = results.WriteJSON
	case o.csv:
		write = results.WriteCSV
	default:
		o.say(cmd, "")
	}
	err := write(cmd.OutOrStdout())
	if o.htmlPath != "" {
		var page bytes.Buffer
		err = errors.Join(err, results.WriteHTML(&page), os.WriteFile(o.htmlPath, page.Bytes(), 0o666))
	}
	return err
}

// printJSON writes v as an indented document.
func printJSON(w io.Writer, v any) error {
	e := json.NewEncoder(w)
	e.SetIndent("", "  ")
	e.SetEscapeHTML(false)
	return e.Encode(v)
}
