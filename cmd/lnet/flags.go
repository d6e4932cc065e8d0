package main

import (
	"encoding"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/lnetgo/lnetgo/internal/units"
	"github.com/lnetgo/lnetgo/wire"
)

// unlimited, as the most operands, allows any number.
const unlimited = -1

// operands checks the number of arguments, and names what is missing.
func operands(least, most int, needed string) cobra.PositionalArgs {
	return func(_ *cobra.Command, args []string) error {
		switch {
		case len(args) < least:
			return fmt.Errorf("give %s", needed)
		case most != unlimited && len(args) > most:
			return fmt.Errorf("unexpected argument %q", args[most])
		}
		return nil
	}
}

// funcFlag is a flag that calls set for each use. Help shows kind as its value,
// and standard as its default.
type funcFlag struct {
	kind, standard string
	set            func(string) error
}

func (f *funcFlag) Type() string          { return f.kind }
func (f *funcFlag) String() string        { return f.standard }
func (f *funcFlag) Set(text string) error { return f.set(text) }

// parsedFlag stores in v what parse reads.
func parsedFlag[T any](v *T, kind string, parse func(string) (T, error)) *funcFlag {
	return &funcFlag{kind: kind, set: func(text string) (err error) {
		*v, err = parse(text)
		return err
	}}
}

// listFlag collects what parse reads, from repeated uses and from lists with commas.
func listFlag[T any](list *[]T, kind string, parse func(string) (T, error)) pflag.Value {
	return &funcFlag{kind: kind, set: func(text string) error {
		for item := range strings.SplitSeq(text, ",") {
			v, err := parse(item)
			if err != nil {
				return err
			}
			*list = append(*list, v)
		}
		return nil
	}}
}

func textFlag(v encoding.TextUnmarshaler, kind string) pflag.Value {
	return &funcFlag{kind: kind, set: func(text string) error { return v.UnmarshalText([]byte(text)) }}
}

// countFlag takes a whole number from least to most.
func countFlag(v *int, least, most int) pflag.Value {
	f := parsedFlag(v, "N", func(text string) (int, error) { return parseCount(text, least, most) })
	if *v != 0 {
		f.standard = strconv.Itoa(*v)
	}
	return f
}

func parseCount(text string, least, most int) (int, error) {
	n, err := strconv.Atoi(strings.TrimSpace(text))
	if err != nil || n < least || n > most {
		return 0, fmt.Errorf("write a whole number from %d to %d", least, most)
	}
	return n, nil
}

// nidListFlag joins the lists of repeated uses. It refuses a blank one, which as
// --allow would let everyone in.
func nidListFlag(list *wire.NIDList) pflag.Value {
	return parsedFlag(list, "NIDS", func(text string) (wire.NIDList, error) {
		added, err := wire.ParseNIDList(text)
		if err != nil {
			return added, err
		} else if added.IsEmpty() {
			return added, errors.New("the list is empty")
		}
		return wire.ParseNIDList(list.String() + " " + added.String())
	})
}

func sizeFlag(v *int64) pflag.Value { return parsedFlag(v, "SIZE", units.ParseSize) }

// durationFlag has the value in v as its default.
func durationFlag(v *time.Duration) pflag.Value {
	f := parsedFlag(v, "DURATION", units.ParseDuration)
	if *v != 0 {
		f.standard = v.String()
	}
	return f
}

// timeoutFlag is a durationFlag that cannot be zero.
func timeoutFlag(v *time.Duration) pflag.Value {
	return &funcFlag{"DURATION", v.String(), func(text string) (err error) {
		if *v, err = units.ParseDuration(text); err == nil && *v == 0 {
			err = errors.New("a timeout must be above zero")
		}
		return err
	}}
}

func parseMessageSize(text string) (int, error) {
	size, err := units.ParseSize(text)
	if err == nil && size > wire.MTU {
		err = fmt.Errorf("%s is over the LNet MTU of 1 MiB", units.Size(size))
	}
	return int(size), err
}

// beforeRun adds a step that runs once all flags are known.
func beforeRun(cmd *cobra.Command, step func() error) {
	earlier := cmd.PreRunE
	cmd.PreRunE = func(cmd *cobra.Command, args []string) error {
		if earlier != nil {
			if err := earlier(cmd, args); err != nil {
				return err
			}
		}
		return step()
	}
}

func bitsFlag(v *uint64) pflag.Value { return parsedFlag(v, "BITS", parseBits) }

func parseBits(text string) (uint64, error) {
	text = strings.TrimSpace(text)
	bits, err := strconv.ParseUint(text, 0, 64)
	if err != nil || len(text) > 1 && text[0] == '0' && text[1] <= '9' { // it would be octal
		return 0, errors.New("write 64 bits in decimal, with no leading zero, or in hexadecimal after 0x")
	}
	return bits, nil
}
