# packaging/build runs nfpm in the directory where it has put these files.
name: lnetgo
arch: ${ARCH}
version: ${VERSION}
maintainer: ${PACKAGER}
section: net
priority: optional
description: |
  Lustre's network protocol, LNet, in user space
  The lnet command pings, diagnoses, benchmarks and serves Lustre networks over
  TCP and RDMA, with no kernel module.
umask: 0o022
contents:
  - {src: lnet, dst: /usr/bin/lnet}
  - {src: man/*.1.gz, dst: /usr/share/man/man1/}
  - {src: completion.bash, dst: /usr/share/bash-completion/completions/lnet}
  - {src: completion.fish, dst: /usr/share/fish/vendor_completions.d/lnet.fish}
  - {src: completion.zsh, dst: /usr/share/zsh/vendor-completions/_lnet, packager: deb}
  - {src: completion.zsh, dst: /usr/share/zsh/site-functions/_lnet, packager: rpm}
  - {src: lnetgo.service, dst: /lib/systemd/system/lnetgo.service, packager: deb}
  - {src: lnetgo.service, dst: /usr/lib/systemd/system/lnetgo.service, packager: rpm}
  - {src: lnetgo.default, dst: /etc/default/lnetgo, type: config|noreplace}
  - {src: doc, dst: /usr/share/doc/lnetgo, type: tree}
rpm:
  buildhost: localhost
scripts:
  postinstall: postinstall
  preremove: preremove
