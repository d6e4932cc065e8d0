package main

import (
	"errors"
	"slices"

	"github.com/spf13/pflag"

	"github.com/lnetgo/lnetgo/config"
	"github.com/lnetgo/lnetgo/internal/escape"
)

// isServeSetting reports whether a flag belongs in the "lnet serve" section of an
// export. The node itself tells what became of its flags, and of --forward; the credits
// are here too, for NIs that are added later.
func isServeSetting(flag *pflag.Flag) bool {
	if _, ofNode := flag.Annotations[nodeFlagMark]; ofNode {
		return flag.Name == "credits" || flag.Name == "peer-credits"
	}
	return !slices.Contains([]string{"help", "forward", "cpu-profile"}, flag.Name)
}

// recordedValue is a flag's value that remembers its text.
type recordedValue struct {
	pflag.Value
	text string
}

func (v *recordedValue) Set(text string) error {
	if v.Type() == "NIDS" && v.text != "" { // repeats add up
		v.text += " " + text
	} else {
		v.text = text
	}
	return v.Value.Set(text)
}

func recordServeSettings(flags *pflag.FlagSet) {
	flags.VisitAll(func(flag *pflag.Flag) {
		if isServeSetting(flag) {
			flag.Value = &recordedValue{Value: flag.Value}
		}
	})
}

// applyServeSettings sets the flags that the command line has left alone, and returns
// all that are then in force.
func applyServeSettings(flags *pflag.FlagSet, settings []config.Setting) (inForce []config.Setting, err error) {
	rivals := map[string]string{"cpus": "numa", "numa": "cpus"}
	for _, s := range settings {
		flag := flags.Lookup(s.Name)
		switch {
		case flag == nil || !isServeSetting(flag):
			err = errors.New("lnet serve has no setting " + escape.Quote(s.Name))
		case s.Name == "selftest-from" && flags.Changed("selftest") && flags.Lookup("selftest").Value.String() == "false":
		case !flag.Changed && !flags.Changed(rivals[s.Name]):
			err = flag.Value.Set(s.Value)
		}
		if err != nil {
			return nil, withStatus(exitUsage, &config.Error{Position: s.Position, Err: err})
		}
	}
	flags.VisitAll(func(flag *pflag.Flag) {
		if v, ok := flag.Value.(*recordedValue); ok && v.text != "" {
			inForce = append(inForce, config.Setting{Name: flag.Name, Value: v.text})
		}
	})
	return inForce, nil
}
