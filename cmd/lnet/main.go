// Lnet pings, diagnoses, benchmarks and serves Lustre networks (LNet) over TCP
// and RDMA, with no kernel module. Run "lnet help" for its commands.
package main

import (
	"cmp"
	"context"
	"os"
	"os/signal"
	"runtime/debug"
	"syscall"

	"github.com/spf13/cobra"
)

// version is stamped by a release: -ldflags "-X main.version=v1.2.3".
var version string

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // a second signal ends the process at once
	os.Exit(execute(ctx, newRoot()))
}

func newRoot() *cobra.Command {
	root := &cobra.Command{
		Use:   "lnet",
		Short: "Ping, diagnose, benchmark and serve Lustre networks",
		Long: `lnet speaks Lustre's network protocol, LNet, over TCP and RDMA, with no kernel module.

Exit status: 0 success; 1 a peer did not answer, or a transfer or check failed;
2 bad usage or a bad file; 3 this host lacks a privilege, device or other resource.`,
		Version:           cmp.Or(version, builtVersion()),
		SilenceErrors:     true,
		SilenceUsage:      true,
		DisableAutoGenTag: true,
	}
	root.Flags().Bool("version", false, "print the version")
	root.SetUsageFunc(printUsage)
	root.AddCommand(
		newServeCommand(),
		newPingCommand(),
		newDoctorCommand(),
		newBenchCommand(),
		newSurveyCommand(),
		newDevicesCommand(),
		newDecodeCommand(),
		newConfigCommand(),
		newSendCommand(),
		newRecvCommand(),
		newGetCommand(),
		newLimitsTopic(),
		newManCommand(),
	)
	root.AddCommand(newControlCommands()...)
	return root
}

func builtVersion() string {
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" {
		return info.Main.Version
	}
	return "(devel)"
}
