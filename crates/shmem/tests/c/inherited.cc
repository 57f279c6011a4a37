// Prints and communicates in the state that its arguments name, which it takes on before it starts itself
// anew.
#include <shmem.h>
#include <signal.h>
#include <sys/time.h>
#include <unistd.h>

#include <cstdio>
#include <iostream>
#include <string>

static long seen = -1;

static void take_on(const std::string& state) {
  if (state == "closed") close(0), close(1), close(2);
  if (state == "unread") {
    int ends[2];
    if (pipe(ends) != 0) _exit(2);
    close(ends[0]), dup2(ends[1], 2), signal(SIGPIPE, SIG_DFL);
  }
  if (state == "deaf") {
    sigset_t all;
    sigfillset(&all), sigprocmask(SIG_BLOCK, &all, nullptr), signal(SIGCHLD, SIG_IGN);
  }
  if (state == "interrupted") {
    struct sigaction action = {};
    action.sa_handler = [](int) {};
    const itimerval often = {{0, 200}, {0, 200}};
    sigaction(SIGALRM, &action, nullptr), setitimer(ITIMER_REAL, &often, nullptr);
  }
}

int main(int count, char** arguments) {
  const std::string state = arguments[1];
  take_on(state);
  if (count > 2) return execl(arguments[0], arguments[0], "", nullptr);
  std::ios::sync_with_stdio(false);
  shmem_init();
  const int me = shmem_my_pe(), pes = shmem_n_pes();
  // More than a buffer holds, so that it is written.
  for (int line = 0; line < 2000 && state != "killed"; line++) std::printf("line %d\n", line);
  std::printf("printf of PE %d\n", me);
  std::cout << "cout of PE " << me << '\n';
  shmem_long_p(&seen, me, (me + 1) % pes);
  shmem_barrier_all();
  shmem_finalize();
  if (state == "killed") raise(SIGKILL);
  return seen != (me + pes - 1) % pes;
}
