package main

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"os"
	"strconv"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/lnetgo/lnetgo/cmd/lnet/internal/control"
	"github.com/lnetgo/lnetgo/cmd/lnet/internal/targets"
	"github.com/lnetgo/lnetgo/wire"
)

// nodeVariable stands in for --node.
const nodeVariable = "LNET_NODE"

// A verb is a command that a running node carries out. Its flags fill in the Request.
type verb struct {
	control.Request
	cmd     *cobra.Command
	node    string
	timeout time.Duration
	ignored []string // flags of lnetctl's that have no effect
	// operands, if set, takes in the command's arguments.
	operands func([]string) error
	output   string
}

// newVerb makes the command use, which sends the node that command.
func newVerb(command, use, short string) *verb {
	v := &verb{Request: control.Request{Command: command}, timeout: 30 * time.Second}
	v.cmd = &cobra.Command{Use: use, Short: short, Args: operands(0, 0, ""), RunE: v.run}
	fs := v.cmd.Flags()
	fs.StringVar(&v.node, "node", "", "which 'lnet serve', if several run: a `NID`, a process id or a socket's path ($"+nodeVariable+")")
	fs.BoolVar(&v.JSON, "json", false, "print JSON instead of YAML")
	fs.Var(timeoutFlag(&v.timeout), "timeout", "how long to wait for the node")
	return v
}

func newGroup(name, short string, verbs ...*verb) *cobra.Command {
	group := &cobra.Command{Use: name, Short: short}
	for _, v := range verbs {
		group.AddCommand(v.cmd)
	}
	return group
}

func (v *verb) run(cmd *cobra.Command, args []string) error {
	if v.operands != nil {
		if err := v.operands(args); err != nil {
			return err
		}
	}
	for _, name := range v.ignored {
		if cmd.Flags().Changed(name) {
			fmt.Fprintf(cmd.ErrOrStderr(), "warning: --%s has no effect here\n", name)
		}
	}
	doc, err := v.call(cmd.Context())
	if errors.Is(err, control.ErrNoNode) {
		return withStatus(exitHost, err)
	} else if err != nil || len(doc) == 0 {
		return err
	}
	if v.JSON {
		var indented bytes.Buffer
		if err := json.Indent(&indented, doc, "", "  "); err != nil {
			return err
		}
		doc = append(indented.Bytes(), '\n')
	}
	if v.output != "" {
		return badFile(replaceFile(v.output, doc, warner(cmd)))
	}
	_, err = cmd.OutOrStdout().Write(doc)
	return err
}

func (v *verb) call(ctx context.Context) ([]byte, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, v.timeout, fmt.Errorf("timed out after %v", v.timeout))
	defer cancel()
	socket, err := control.Find(ctx, cmp.Or(v.node, os.Getenv(nodeVariable)))
	if err != nil {
		return nil, err
	}
	return control.Call(ctx, socket, v.Request)
}

// operand has take read the command's one argument, if it is given.
func (v *verb) operand(take func(string) error) {
	v.operands = func(args []string) error {
		if len(args) == 0 {
			return nil
		}
		return take(args[0])
	}
}

// The methods below each add a flag, and return the verb.

func (v *verb) flag(value pflag.Value, name, short, usage string) *verb {
	v.cmd.Flags().VarP(value, name, short, usage)
	return v
}

func (v *verb) toggle(on *bool, name, short, usage string) *verb {
	v.cmd.Flags().BoolVarP(on, name, short, false, usage)
	return v
}

func (v *verb) net(usage string) *verb {
	return v.flag(parsedFlag(&v.Net, "NET", wire.ParseNet), "net", "n", usage)
}

func (v *verb) nid(name, short, usage string) *verb {
	var given string
	beforeRun(v.cmd, func() error {
		if !v.cmd.Flags().Changed(name) {
			return nil
		}
		return v.setNID(given)
	})
	return v.flag(&funcFlag{kind: "NID", set: func(text string) error { given = text; return nil }}, name, short, usage)
}

func (v *verb) setNID(text string) error {
	target, err := oneTarget(v.cmd, v.timeout, text)
	v.NID = target.NID
	return err
}

func (v *verb) nids(name, short, usage string) *verb {
	var named targets.List
	patterns := nidListFlag(&v.NIDs)
	beforeRun(v.cmd, func() error {
		if len(named.Targets) == 0 {
			return nil
		} else if err := named.Resolve(v.cmd.Context(), v.timeout); err != nil {
			return err
		}
		showNames(v.cmd, named.Targets)
		return patterns.Set(joinNIDs(named.NIDs()))
	})
	return v.flag(&funcFlag{kind: "NIDS", set: func(text string) error {
		if _, err := wire.ParseNIDList(text); err != nil {
			return named.Add(text)
		}
		return patterns.Set(text)
	}}, name, short, usage)
}

func (v *verb) pattern(p *wire.Pattern, name, short, usage string) *verb {
	return v.flag(parsedFlag(p, "PATTERN", wire.ParsePattern), name, short, usage)
}

// number adds a flag whose absence differs from any value.
func (v *verb) number(n **int, least, most int, name, short, usage string) *verb {
	return v.flag(parsedFlag(n, "N", func(text string) (*int, error) {
		value, err := parseCount(text, least, most)
		return &value, err
	}), name, short, usage)
}

func (v *verb) health() *verb {
	return v.number(&v.Health, 0, 1000, "health", "t", "force the health, from 0 to 1000")
}

func (v *verb) priority(usage string) *verb {
	return v.number(&v.Priority, 0, math.MaxInt32, "priority", "p", usage)
}

func (v *verb) index(usage string) *verb {
	return v.number(&v.Index, -1, math.MaxInt32, "idx", "i", usage)
}

// ignore accepts a flag of lnetctl's that takes a value, and warns of it.
func (v *verb) ignore(name, short string) *verb {
	v.ignored = append(v.ignored, name)
	v.cmd.Flags().StringP(name, short, "", "")
	return v.hide(name)
}

// tolerate accepts a switch of lnetctl's that asks for what happens anyway.
func (v *verb) tolerate(name, short string) *verb {
	return v.toggle(new(bool), name, short, "").hide(name)
}

func (v *verb) hide(name string) *verb {
	v.cmd.Flags().Lookup(name).Hidden = true
	return v
}

// verbose takes each of lnetctl's spellings: -v, -v 2, -v2 and --verbose=2.
func (v *verb) verbose() *verb {
	const most = 4
	fs := v.cmd.Flags()
	level := countFlag(&v.Verbose, 0, math.MaxInt32)
	fs.VarPF(level, "verbose", "v", "show more; -v 2 shows everything").NoOptDefVal = "1"
	for n := range most + 1 {
		digit := strconv.Itoa(n)
		fs.VarPF(level, "level-"+digit, digit, "").NoOptDefVal = digit
		v.hide("level-" + digit)
	}
	v.operand(func(text string) error { return withStatus(exitUsage, level.Set(text)) })
	v.cmd.Args = func(cmd *cobra.Command, args []string) error {
		if fs.Changed("verbose") {
			return operands(0, 1, "")(cmd, args)
		}
		return operands(0, 0, "")(cmd, args)
	}
	return v
}
