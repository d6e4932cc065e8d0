package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/lnetgo/lnetgo/cmd/lnet/internal/control"
	"github.com/lnetgo/lnetgo/cmd/lnet/internal/plan"
	"github.com/lnetgo/lnetgo/config"
	"github.com/lnetgo/lnetgo/internal/escape"
)

// reloadOn reads the files of --config again at each signal, until the context ends.
// The plan is the one that they last gave.
func (s *serveCommand) reloadOn(ctx context.Context, signals <-chan os.Signal, cmd *cobra.Command, last *plan.Plan, c *control.Controller) {
	log := last.Logger
	for {
		select {
		case <-ctx.Done():
			return
		case <-signals:
		}
		if len(s.configs.paths) == 0 {
			log.Warn("there is nothing to reload without --config")
		} else if next, err := s.reload(ctx, cmd, last, c); err != nil {
			log.Error("the configuration was not reloaded, and nothing has changed", "cause", escape.Line(err.Error()))
		} else {
			log.Warn("the configuration was reloaded") // the default level must show it
			last = next
		}
	}
}

func (s *serveCommand) reload(ctx context.Context, cmd *cobra.Command, last *plan.Plan, c *control.Controller) (next *plan.Plan, err error) {
	o := s.typed
	if o.Files, err = s.configs.read(cmd); err != nil {
		return nil, err
	}
	if next, err = plan.New(o); err != nil {
		return nil, err
	}
	if err := checkNotEmptied(o.Files, last, next); err != nil {
		return nil, err
	}
	if err := control.CheckFlags(last.Serve, next.Serve, next.Positions); err != nil {
		return nil, err
	}
	if cmd.Flags().Changed("forward") {
		next.Forward = s.forward
	}
	return next, c.Reload(ctx, control.Setup{Config: last.Config, Drivers: last.Drivers}, control.Setup{Config: next.Config, Drivers: next.Drivers, Positions: next.Positions})
}

// checkNotEmptied keeps a failed export, or a file that is being written, from taking a router apart.
func checkNotEmptied(files []config.File, last, next *plan.Plan) error {
	empty := map[string]bool{}
	for _, file := range files {
		empty[file.Name] = strings.TrimSpace(file.Text) == ""
	}
	for _, at := range last.Positions {
		if empty[at.File] {
			return fmt.Errorf("%s is empty; to remove its settings, leave a comment in it", at.File)
		}
	}
	if next.Chosen && !last.Chosen {
		return errors.New("the files no longer name a network")
	}
	return nil
}
