package plan

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/lnetgo/lnetgo/cmd/lnet/internal/kernel"
	"github.com/lnetgo/lnetgo/config"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// readKernel returns nil unless the options leave the choice to this host's kernel LNet.
func (o *Options) readKernel() *kernel.LNet {
	if o.Listen || o.NoKernel || len(o.Files) > 0 {
		return nil
	}
	ctx, cancel := context.WithTimeout(context.Background(), cmp.Or(o.KernelTimeout, 3*time.Second))
	defer cancel()
	host, _ := config.LocalHost() // without it, the files' NIs have no address
	return kernel.Read(ctx, host)
}

// followKernel returns the kernel's ports, and its routes to the targets. The others
// would make the node ping every gateway of the site.
func (o *Options) followKernel(targets []wire.NID) *config.Settings {
	s := new(config.Settings)
	k := o.readKernel()
	if k == nil || k.State == kernel.NotLoaded {
		return s
	}
	s.Options = map[string]string{}
	for _, id := range []string{"lnet.accept_port", "lnet.accept_port_bulk", "ko2iblnd.service"} {
		s.Options[id] = k.Settings.Options[id]
	}
	nets := map[wire.Net]bool{}
	for _, target := range targets {
		nets[target.Net()] = true
	}
	s.Routes = slices.DeleteFunc(k.Settings.Routes, func(r transport.Route) bool { return !nets[r.Net] })
	return s
}

// A Diagnosis is a plan for a caller that opens the NIs itself.
type Diagnosis struct {
	*Plan
	// NIs includes those whose interface is missing. With none, IP routing chooses.
	NIs []config.NI
	// Origin says whose configuration this is.
	Origin string
	// Kernel is nil unless the NIs are the kernel's.
	Kernel *kernel.LNet
	// Unread says why a file that the kernel would read was left out.
	Unread error
}

// ForDiagnosis plans with the files of the options or else, if they name no NI, with
// this host's kernel LNet. It keeps every route. For a mount, an LNet that is only
// installed counts too, with its defaults.
func ForDiagnosis(options Options, mount bool) (*Diagnosis, error) {
	o := &options
	o.Verbose = true // a trap in a file may be the cause
	d := &Diagnosis{Plan: &Plan{options: o}, Origin: "none that a mount would use; the flags and IP routing choose the NIs"}
	named := len(o.NIDs) > 0 || o.Networks != ""
	base := new(config.Settings)
	k := o.readKernel()
	if k != nil && k.Settings == nil && k.Installed && mount {
		k.Settings = new(config.Settings)
	}
	if k != nil && !named {
		d.Unread = k.Unread
	}
	switch {
	case k == nil || k.Settings == nil:
	case named && k.State != kernel.NotLoaded:
		base, d.Origin = k.Settings, "the NIs of the flags, with the routes and ports of "+k.Describe()
	case !named:
		base, d.Origin, d.Kernel = k.Settings, k.Describe(), k
	}
	settings, err := o.settings(base)
	if err != nil {
		return nil, err
	}
	if len(o.Files) > 0 {
		d.Origin = o.Files[0].Name
		for _, file := range o.Files[1:] {
			d.Origin += ", " + file.Name
		}
	}
	if err := settings.CheckMatched(); err != nil && d.Kernel == nil {
		return nil, err
	} else if err != nil {
		d.Kernel.Err = err
	}
	// With no network named, a kernel takes tcp on the first interface.
	if len(settings.NIs) == 0 && (len(o.Files) > 0 || d.Kernel != nil && d.Kernel.State != kernel.Running && d.Kernel.Err == nil) {
		host, _ := config.LocalHost()
		if first, err := config.ParseNetworks("tcp", host); err == nil {
			settings.NIs = first.NIs
			d.Origin += "; no network is named, so LNet takes tcp on the first interface, " + first.NIs[0].Interface
		}
	}
	d.NIs = settings.NIs
	settings.NIs = slices.DeleteFunc(slices.Clone(d.NIs), func(ni config.NI) bool { return !ni.NID.IsValid() || checkNet(ni.Net) != nil })
	if d.Config, d.Drivers, err = settings.NodeConfig(); err != nil {
		return nil, err
	}
	d.Routes = overrideRoutes(settings.Routes, o.Routes)
	d.applyOptions()
	return d, nil
}
