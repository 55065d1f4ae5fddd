# Listens on a node for the user's own connections, until stdin ends. bash cannot listen.
#
# Arguments: a new directory below one that only the user can enter, and a port of the loopback, or
# `agent` for a Unix socket of that name in the directory. It prints the port, and then a number N for each
# connection, which a relay takes up through the FIFOs N.in and N.out.
use strict;
use Socket;
use POSIX ();

my ($dir, $port) = @ARGV;
my $is_tcp = $port ne 'agent';
umask 077;
$| = 1;
@SIG{qw(CHLD PIPE ALRM)} = qw(IGNORE IGNORE DEFAULT);

socket(my $listener, $is_tcp ? PF_INET : PF_UNIX, SOCK_STREAM, 0) or die "$!\n";
if ($is_tcp) {
  -r '/proc/net/tcp' or die "the node does not tell who connects to a port\n";
  setsockopt($listener, SOL_SOCKET, SO_REUSEADDR, 1);
  bind($listener, pack_sockaddr_in($port, INADDR_LOOPBACK)) or die "$!\n";
  ($port) = unpack_sockaddr_in(getsockname $listener);
}
mkdir $dir and chdir $dir or die "$dir: $!\n";
$is_tcp or bind($listener, pack_sockaddr_un('agent')) or die "$!\n";
listen($listener, 128) or die "$!\n";
print $is_tcp ? $port : 0, "\n";

my $watched = '';
vec($watched, $_, 1) = 1 for 0, fileno $listener;
for (my $count = 1; ; $count++) {
  select(my $ready = $watched, undef, undef, undef) > 0 or next;
  last if vec($ready, 0, 1);
  my $peer = accept(my $socket, $listener) or next;
  next if $is_tcp && !is_own($peer);
  POSIX::mkfifo("$count.$_", 0600) for qw(in out);
  my $child = fork // next;
  carry($socket, $count) if $child == 0;
  print "$count\n";
}
unlink 'agent', glob '*.in *.out';
chdir '/' and rmdir $dir;

# The kernel's tables name the owner of the other end. One that is closed already has no inode, and passes for root's.
sub is_own {
  my ($from, $address) = unpack_sockaddr_in(shift);
  my $local = sprintf '%08X:%04X', unpack('L', $address), $from;
  my $remote = sprintf '%08X:%04X', unpack('L', INADDR_LOOPBACK), $port;
  # A row can be missed while the table changes.
  for my $file (('/proc/net/tcp', '/proc/net/tcp6') x 3) {
    open(my $table, '<', $file) or next;
    while (<$table>) {
      my @row = split;
      return $row[7] == $< if $row[1] =~ /$local$/ && $row[2] =~ /$remote$/ && $row[9];
    }
  }
  return 0;
}

# In a process for each direction.
sub carry {
  my ($socket, $name) = @_;
  close $_ for $listener, *STDIN, *STDOUT, *STDERR;
  # The daemon may be gone.
  alarm 120;
  open(my $in, '<', "$name.in") or exit;
  open(my $out, '>', "$name.out") or exit;
  alarm 0;
  unlink "$name.in", "$name.out";
  if (fork // exit) {
    close $out;
    copy($in, $socket);
    shutdown $socket, 1;
  } else {
    close $in;
    copy($socket, $out);
  }
  exit;
}

sub copy {
  my ($from, $to) = @_;
  while (sysread $from, my $bytes, 65536) {
    substr($bytes, 0, syswrite($to, $bytes) // return, '') while length $bytes;
  }
}
