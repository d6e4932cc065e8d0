package main

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"

	"github.com/spf13/cobra"

	"github.com/lnetgo/lnetgo/config"
)

func newConfigCommand() *cobra.Command {
	var asJSON bool
	var interfaces []config.Interface
	show := &cobra.Command{
		Use:   "show FILE",
		Short: "Say what an lnet.conf or modprobe file means on this host",
		Long: fmt.Sprintf(`Show reads lnetctl YAML or modprobe.d lines (standard input for -) and prints what
they set on this host, as YAML that "lnetctl import" accepts. It warns of known
traps, and of each setting that lnet ignores. It needs no privilege, and sends nothing.

A file may have %d MiB, and its ranges or YAML aliases may stand for %d values.`, config.MaxFileSize>>20, config.MaxExpansion),
		Example: `  lnet config show /etc/lnet.conf
  cat /etc/modprobe.d/*.conf | lnet config show -
  lnet config show --interface eth0=192.0.2.7,ib0=198.51.100.7 site.conf`,
		Args: operands(1, 1, "a file, such as /etc/lnet.conf"),
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			host := config.Host(interfaces)
			if len(host) == 0 {
				if host, err = config.LocalHost(); err != nil {
					return withStatus(exitHost, err)
				}
			}
			return showConfig(cmd, args[0], host, asJSON)
		},
	}
	show.Flags().BoolVar(&asJSON, "json", false, "print the same keys as JSON")
	show.Flags().Var(listFlag(&interfaces, "NAME=ADDRESS", parseInterface), "interface", "show it for another host, which has these interfaces; repeatable")

	group := &cobra.Command{Use: "config", Short: "Read Lustre's configuration files"}
	group.AddCommand(show)
	return group
}

func parseInterface(text string) (config.Interface, error) {
	name, address, _ := strings.Cut(strings.TrimSpace(text), "=")
	prefix, err := netip.ParsePrefix(address)
	if addr, bareErr := netip.ParseAddr(address); bareErr == nil {
		prefix, err = addr.Prefix(addr.BitLen())
	}
	if err != nil || name == "" {
		return config.Interface{}, errors.New("write NAME=ADDRESS, such as eth0=192.0.2.7/24")
	}
	return config.Interface{Name: name, Addrs: []netip.Prefix{prefix}}, nil
}

func showConfig(cmd *cobra.Command, path string, host config.Host, asJSON bool) (err error) {
	var settings *config.Settings
	if path == "-" {
		settings, err = config.Read(standardInput, interruptible{cmd.Context(), cmd.InOrStdin()}, host)
	} else {
		settings, err = config.Load(path, host)
	}
	if err != nil {
		return withStatus(exitUsage, err)
	}
	for _, warning := range settings.Warnings {
		fmt.Fprintf(cmd.ErrOrStderr(), "warning: %s\n", warning)
	}
	if asJSON {
		return printJSON(cmd.OutOrStdout(), settings)
	}
	_, err = cmd.OutOrStdout().Write(settings.YAML())
	return err
}
