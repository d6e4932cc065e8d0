package main

import (
	"fmt"
	"os"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/lnetgo/lnetgo/cmd/lnet/internal/targets"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// addTargetsFlag gives cmd --targets, which readTargets reads.
func addTargetsFlag(cmd *cobra.Command) {
	cmd.Flags().StringArray("targets", nil, "take targets from `FILE`, or from standard input for -")
}

// someTargets requires an argument or --targets.
func someTargets(cmd *cobra.Command, args []string) error {
	if cmd.Flags().Changed("targets") {
		return nil
	}
	return operands(1, unlimited, "a NID, such as 192.0.2.1@tcp or oss01@o2ib")(cmd, args)
}

// readTargets resolves the arguments, and the files of --targets if cmd has that flag.
func readTargets(cmd *cobra.Command, timeout time.Duration, args ...string) (*targets.List, error) {
	var list targets.List
	for _, arg := range args {
		if err := list.Add(arg); err != nil {
			return nil, err
		}
	}
	paths, _ := cmd.Flags().GetStringArray("targets")
	for _, path := range paths {
		if err := readTargetFile(cmd, &list, path); err != nil {
			return nil, err
		}
	}
	return &list, list.Resolve(cmd.Context(), timeout)
}

func readTargetFile(cmd *cobra.Command, list *targets.List, path string) error {
	if path == "-" {
		return list.Read(standardInput, interruptible{cmd.Context(), cmd.InOrStdin()})
	}
	file, err := os.Open(path)
	if err != nil {
		return badFile(err)
	}
	defer file.Close()
	return list.Read(path, file)
}

// oneTarget resolves an argument that must name one node, and returns its first NID.
func oneTarget(cmd *cobra.Command, timeout time.Duration, arg string) (targets.Target, error) {
	list, err := targets.Parse(cmd.Context(), timeout, arg)
	if err != nil {
		return targets.Target{}, err
	} else if nodes := list.Nodes(); len(nodes) > 1 {
		return targets.Target{}, usagef("%q names %d nodes; give one", arg, len(nodes))
	}
	showNames(cmd, list.Targets[:1])
	return list.Targets[0], nil
}

// showNames says what the first few names resolved to, for a command whose results
// have only NIDs.
func showNames(cmd *cobra.Command, all []targets.Target) {
	const most = 16
	for _, t := range all[:min(len(all), most)] {
		if t.Name != "" {
			fmt.Fprintf(cmd.ErrOrStderr(), "%s is %s\n", t.Name, t.NID)
		}
	}
}

// routesFlag resolves its gateways only before the run, since --timeout may follow it.
func routesFlag(cmd *cobra.Command, timeout *time.Duration, routes *[]transport.Route) pflag.Value {
	var given []*targets.Route
	beforeRun(cmd, func() error {
		deadline := time.Now().Add(*timeout)
		for _, r := range given {
			if err := r.Gateways.Resolve(cmd.Context(), time.Until(deadline).Round(time.Millisecond)); err != nil {
				return fmt.Errorf("--route: %w", err)
			}
			showNames(cmd, r.Gateways.Targets)
			for _, gateway := range r.Gateways.NIDs() {
				*routes = append(*routes, transport.Route{Net: r.Net, Gateway: gateway})
			}
		}
		return nil
	})
	return &funcFlag{kind: "NET=GATEWAY", set: func(text string) error {
		more, err := targets.ParseRoutes(text)
		given = append(given, more...)
		return err
	}}
}

// readNodes reads targets that name no PID.
func (f *nodeFlags) readNodes(cmd *cobra.Command, args []string) (*targets.List, error) {
	list, err := readTargets(cmd, max(f.timeout, pingTimeout), args...)
	if err != nil {
		return nil, err
	}
	for _, id := range list.Targets {
		if id.PID != 0 && id.PID != wire.LustrePID {
			return nil, usagef("%s: give a NID without a PID", id)
		}
	}
	return list, nil
}

// readNIDs is readNodes for a command whose results have no names.
func (f *nodeFlags) readNIDs(cmd *cobra.Command, args []string) ([]wire.NID, error) {
	list, err := f.readNodes(cmd, args)
	if err != nil {
		return nil, err
	}
	showNames(cmd, list.Targets)
	return list.NIDs(), nil
}
