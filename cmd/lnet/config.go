package main

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/lnetgo/lnetgo/config"
)

func newConfigCommand() *cobra.Command {
	var asJSON bool
	var interfaces []config.Interface
	show := &cobra.Command{
		Use:   "show FILE...",
		Short: "Show what an lnet.conf or modprobe file means on this host",
		Long: fmt.Sprintf(`Show reads lnetctl YAML, modprobe.d lines or lnet_routes.conf, from files, directories
or standard input (-), and prints what they set together on this host, as YAML that
"lnetctl import" accepts. It warns about common mistakes and ignored settings.
It needs no privilege, and sends nothing.

A file may have %d MiB, and its ranges or YAML aliases may stand for %d values.`, config.MaxFileSize>>20, config.MaxExpansion),
		Example: `  lnet config show /etc/lnet.conf
  lnet config show /etc/modprobe.d /etc/lnet.conf
  lnet config show --interface eth0=192.0.2.7,ib0=198.51.100.7 site.conf`,
		Args: operands(1, unlimited, "a file, such as /etc/lnet.conf"),
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			host := config.Host(interfaces)
			if len(host) == 0 {
				if host, err = config.LocalHost(); err != nil {
					return withStatus(exitHost, err)
				}
			}
			return showConfig(cmd, args, host, asJSON)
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

// configFiles are the files, directories or standard input that a user has named.
type configFiles struct {
	paths []string
	stdin *config.File // which can be read only once
}

func (c *configFiles) read(cmd *cobra.Command) (files []config.File, err error) {
	for _, path := range c.paths {
		var more []config.File
		if path != "-" {
			more, err = config.Open(path)
		} else if lists, _ := cmd.Flags().GetStringArray("targets"); slices.Contains(lists, "-") {
			err = errors.New("--config and --targets cannot both read standard input")
		} else {
			if c.stdin == nil {
				c.stdin = new(config.File)
				*c.stdin, err = config.ReadFile(standardInput, interruptible{cmd.Context(), cmd.InOrStdin()})
			}
			more = []config.File{*c.stdin}
		}
		if err != nil {
			return nil, withStatus(exitUsage, err)
		}
		files = append(files, more...)
	}
	return files, nil
}

// loadConfig reads files together, and prints their warnings.
func loadConfig(cmd *cobra.Command, paths []string, host config.Host) (*config.Settings, error) {
	files, err := (&configFiles{paths: paths}).read(cmd)
	if err != nil {
		return nil, err
	}
	settings, err := config.Parse(host, files...)
	if err != nil {
		return nil, withStatus(exitUsage, err)
	}
	for _, warning := range settings.Warnings {
		warner(cmd)(warning.String())
	}
	return settings, nil
}

func showConfig(cmd *cobra.Command, paths []string, host config.Host, asJSON bool) error {
	settings, err := loadConfig(cmd, paths, host)
	if err != nil {
		return err
	} else if asJSON {
		return printJSON(cmd.OutOrStdout(), settings)
	}
	_, err = cmd.OutOrStdout().Write(settings.YAML())
	return err
}
