package main

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/lnetgo/lnetgo/config"
)

// setKeys gives, for each key of "lnetctl set", the same setting in a file.
var setKeys = func() map[string]string {
	keys := map[string]string{
		"routing": "routing: {enable: %q}", "tiny_buffers": "buffers: {tiny: %q}", "small_buffers": "buffers: {small: %q}", "large_buffers": "buffers: {large: %q}",
	}
	for name := range strings.FieldsSeq(`numa_range max_interfaces discovery drop_asym_route retry_count transaction_timeout health_sensitivity
		recovery_interval router_sensitivity response_tracking recovery_limit max_recovery_ping_interval`) {
		keys[name] = "global: {" + name + ": %q}"
	}
	return keys
}()

func newSetCommand() *cobra.Command {
	v, names := newVerb("import", "set KEY VALUE", "Change a global setting of a running node"), slices.Sorted(maps.Keys(setKeys))
	v.cmd.Example = "  lnet set routing 1\n  lnet set retry_count 3"
	v.cmd.Args, v.cmd.ValidArgs = operands(2, 2, "a key and its value, such as 'retry_count 3'"), names
	v.operands = func(args []string) error {
		format, ok := setKeys[strings.ReplaceAll(args[0], "-", "_")]
		if !ok {
			return usagef("there is no key %q; use one of: %s", args[0], strings.Join(names, ", "))
		}
		settings, err := config.Parse(nil, config.File{Text: fmt.Sprintf(format, args[1])})
		if failed, ok := errors.AsType[*config.Error](err); ok {
			return withStatus(exitUsage, failed.Err) // there is no file to point at
		}
		for _, warning := range settings.Warnings {
			warner(v.cmd)(warning.Text)
		}
		v.Settings = string(settings.YAML())
		return nil
	}
	return v.cmd
}

func newImportCommand() *cobra.Command {
	v := newVerb("import", "import [FILE...]", "Add the settings of files to a running node, all or nothing").tolerate("add", "a")
	v.toggle(&v.Delete, "del", "d", "remove the files' NIs, routes, peers and policies")
	v.cmd.Args = cobra.ArbitraryArgs
	v.operands = func(paths []string) error {
		if len(paths) == 0 {
			paths = []string{"-"}
		}
		host, err := config.LocalHost()
		if err != nil {
			return withStatus(exitHost, err)
		}
		settings, err := loadConfig(v.cmd, paths, host)
		if err == nil {
			_, _, err = settings.NodeConfig() // it finds an interface that this host lacks
			v.Settings, v.Positions = string(settings.YAML()), settings.Positions()
		}
		return err
	}
	return v.cmd
}

func newDiscoverCommand() *cobra.Command {
	v := newVerb("discover", "discover TARGET...", "Make a running node discover peers, and show their NIDs").tolerate("force", "f")
	v.cmd.Args = someTargets
	addTargetsFlag(v.cmd)
	v.operands = func(args []string) error {
		list, err := readTargets(v.cmd, v.timeout, args...)
		if err != nil {
			return err
		}
		showNames(v.cmd, list.Targets)
		v.Timeout = v.timeout
		return nidListFlag(&v.NIDs).Set(joinNIDs(list.NIDs()))
	}
	return v.cmd
}
