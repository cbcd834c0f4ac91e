#include "tools/diagnose/picture.h"

#include <stdlib.h>
#include <string.h>

/* ---- Which teams ---- */

/* Returns false if the team is new and there is no room for it. */
static bool add_team(const dumped_team_t **teams, int *count, int capacity,
                     const dumped_team_t *team)
{
    for (int i = 0; i < *count; i++)
        if (teams_are_same(teams[i], team))
            return true;
    if (*count == capacity)
        return false;
    teams[(*count)++] = team;
    return true;
}

int picture_choose_teams(const job_t *job, const dumped_team_t **teams, int capacity,
                         bool *has_more)
{
    int count = 0;
    *has_more = false;
    for (const finding_t *finding = job->findings; finding; finding = finding->next)
        if (finding->team && !add_team(teams, &count, capacity, finding->team))
            *has_more = true;
    if (count > 0)
        return count;
    const dump_t *dump = job->latest;
    for (int rank = 0; job->findings && rank < job->size; rank++)
        if (job->findings->culprits[rank] && job->dumps[rank])
            dump = job->dumps[rank];
    for (size_t i = dump->entry_count; i > 0 && count < capacity; i--)
        add_team(teams, &count, capacity, dump->entries[i - 1].team);
    return count;
}

/* ---- Columns ---- */

static bool is_message_of(const entry_t *entry, const dumped_team_t *team)
{
    return entry->team == team && !entry->sequence;
}

/* If a collective is at fault, a message matters only while it has not completed. */
static bool is_shown_message(const picture_t *picture, const entry_t *entry,
                             const dumped_team_t *team)
{
    return is_message_of(entry, team) && !(picture->faulty_sequence && entry_is_completed(entry));
}

static int count_message_columns(const picture_t *picture)
{
    int most = 0;
    for (int i = 0; i < picture->team->size; i++) {
        const dump_t *dump = picture->job->dumps[picture->team->ranks[i]];
        const dumped_team_t *theirs = dump_team(dump, picture->team->id);
        int count = 0;
        for (size_t at = 0; theirs && at < dump->entry_count; at++)
            count += is_shown_message(picture, &dump->entries[at], theirs);
        most = max_int(most, count);
    }
    return min_int(most, picture->faulty_sequence ? 1 : MAX_MESSAGE_COLUMNS);
}

/* The dumps of a healthy job are of different moments, so there it is the last that all have made.
 */
static int64_t last_shown_sequence(const picture_t *picture)
{
    int64_t least = picture->team->last_sequence;
    int64_t most = least;
    for (int i = 0; i < picture->team->size; i++) {
        const dumped_team_t *theirs =
            dump_team(picture->job->dumps[picture->team->ranks[i]], picture->team->id);
        if (theirs && theirs->last_sequence < least)
            least = theirs->last_sequence;
        if (theirs && theirs->last_sequence > most)
            most = theirs->last_sequence;
    }
    if (picture->faulty_sequence && most > picture->faulty_sequence)
        return picture->faulty_sequence + 1;
    return findings_show_fault(picture->job->findings) ? most : least;
}

static void choose_columns(picture_t *picture)
{
    for (const finding_t *finding = picture->job->findings; finding; finding = finding->next)
        if (teams_are_same(finding->team, picture->team) && !picture->faulty_sequence)
            picture->faulty_sequence = finding->sequence;
    picture->message_count = count_message_columns(picture);
    int64_t last = last_shown_sequence(picture);
    int room = MAX_COLUMNS - picture->message_count;
    picture->collective_count = last < room ? max_int((int)last, 0) : room;
    picture->first_sequence = last - picture->collective_count + 1;
}

/* ---- One rank's cells ---- */

static cell_t cell_of(const entry_t *entry)
{
    cell_t cell = {.state = CELL_IN_PROGRESS, .entry = entry};
    if (entry_is_completed(entry))
        cell.state = CELL_COMPLETED;
    else if (entry_is_stuck(entry))
        cell.state = CELL_WAITING;
    else if (strcmp(entry->state, "failed") == 0 || *entry->team->error)
        cell.state = CELL_FAILED;
    int size = entry->dump->size;
    int ahead = (entry->peer - entry->dump->rank + size) % size;
    cell.peer_offset = ahead > size / 2 ? ahead - size : ahead;
    return cell;
}

/* NULL if no column has that collective. */
static cell_t *cell_at(const picture_t *picture, member_t *member, int64_t sequence)
{
    int64_t column = sequence - picture->first_sequence;
    return sequence && column >= 0 && column < picture->collective_count ? &member->cells[column]
                                                                         : NULL;
}

static void fill_collectives(const picture_t *picture, member_t *member,
                             const dumped_team_t *theirs)
{
    const dump_t *dump = member->dump;
    for (int column = 0; column < picture->collective_count; column++) {
        bool is_behind = theirs && theirs->last_sequence < picture->first_sequence + column;
        member->cells[column].state = is_behind ? CELL_NOT_CALLED : CELL_NOT_RECORDED;
    }
    for (const entry_t *entry = dump->entries; entry < dump->entries + dump->entry_count; entry++) {
        cell_t *cell = cell_at(picture, member, entry->sequence);
        if (cell && theirs && entry->team == theirs)
            *cell = cell_of(entry);
    }
}

/* They end with the message that the rank is stuck in, or else with its last. */
static void fill_messages(const picture_t *picture, member_t *member, const dumped_team_t *theirs)
{
    const dump_t *dump = member->dump;
    size_t end = dump->entry_count;
    if (dump->stuck_call && is_message_of(dump->stuck_call, theirs))
        end = (size_t)(dump->stuck_call - dump->entries) + 1;
    for (int left = picture->message_count; left > 0 && end > 0; end--)
        if (is_shown_message(picture, &dump->entries[end - 1], theirs))
            member->cells[picture->collective_count + --left] = cell_of(&dump->entries[end - 1]);
}

/* NULL if the rank is not stuck in a call of the table. */
static cell_t *stuck_cell(member_t *member)
{
    for (cell_t *cell = member->cells; cell < member->cells + MAX_COLUMNS; cell++)
        if (cell->entry && cell->entry == member->dump->stuck_call)
            return cell;
    return NULL;
}

static void note_other_wait(member_t *member)
{
    const dump_t *dump = member->dump;
    if (dump->stuck_call && !stuck_cell(member)) {
        member->other_call = dump->stuck_call->collective;
        member->other_team = dump->stuck_call->team;
    } else if (dump->stuck_agreement) {
        member->other_call = dump->stuck_agreement->agreeing_in;
        member->other_team = dump->stuck_agreement;
    }
}

/* ---- Marks ---- */

static mark_t mark_of_culprit(const finding_t *finding, const member_t *member)
{
    static const mark_t marks[FINDING_KINDS] = {
        [FINDING_MISMATCH] = MARK_DIFFERS, [FINDING_OUTSIDE] = MARK_WAITED_FOR,
        [FINDING_CYCLE] = MARK_DEADLOCKED, [FINDING_PEER_LOST] = MARK_LOST,
        [FINDING_ABORT] = MARK_ABORTED,    [FINDING_TIMEOUT] = MARK_WAITED_FOR,
        [FINDING_ERROR] = MARK_NAMED,      [FINDING_STRAGGLER] = MARK_LATE,
    };
    if (finding->kind != FINDING_WAITING)
        return marks[finding->kind];
    if (finding->sequence || *finding->team->agreeing_in)
        return member->dump ? MARK_MISSING : MARK_SUSPECTED;
    /* In a chain of messages, only the rank at the end is odd. */
    const entry_t *own_wait = member->dump ? member->dump->stuck_call : NULL;
    return own_wait && !own_wait->sequence ? MARK_NONE : MARK_WAITED_FOR;
}

static void add_marks(const picture_t *picture, member_t *member, const finding_t *finding)
{
    if (!finding->culprits[member->rank])
        return;
    mark_t mark = mark_of_culprit(finding, member);
    cell_t *cell = NULL;
    if (mark == MARK_DEADLOCKED)
        cell = stuck_cell(member);
    else if (member->dump && (mark == MARK_DIFFERS || mark == MARK_MISSING))
        cell = cell_at(picture, member, finding->sequence);
    if (cell && mark > cell->mark)
        cell->mark = mark;
    if (mark > member->mark)
        member->mark = mark;
}

static void fill_members(picture_t *picture)
{
    const dumped_team_t *team = picture->team;
    picture->members = must_allocate((size_t)team->size, sizeof(member_t));
    for (int i = 0; i < team->size; i++) {
        member_t *member = &picture->members[i];
        member->rank = team->ranks[i];
        member->dump = picture->job->dumps[member->rank];
        if (!member->dump)
            continue;
        const dumped_team_t *theirs = dump_team(member->dump, team->id);
        fill_collectives(picture, member, theirs);
        if (theirs)
            fill_messages(picture, member, theirs);
        note_other_wait(member);
    }
    for (const finding_t *finding = picture->job->findings; finding; finding = finding->next)
        if (!finding->team || teams_are_same(finding->team, team))
            for (int i = 0; i < team->size; i++)
                add_marks(picture, &picture->members[i], finding);
}

/* ---- Folding ranks into rows ---- */

static int compare_numbers(int a, int b)
{
    return (a > b) - (a < b);
}

static int compare_cells(const cell_t *a, const cell_t *b, bool relative)
{
    int order = compare_numbers((int)a->state, (int)b->state);
    order = order ? order : compare_numbers((int)a->mark, (int)b->mark);
    if (order || !a->entry)
        return order;
    const entry_t *left = a->entry;
    const entry_t *right = b->entry;
    order = strcmp(left->collective, right->collective);
    order = order ? order : strcmp(left->call, right->call);
    order = order ? order : strcmp(left->label, right->label);
    order = order ? order : compare_numbers(left->tag, right->tag);
    if (order)
        return order;
    return relative && left->peer >= 0 && right->peer >= 0
               ? compare_numbers(a->peer_offset, b->peer_offset)
               : compare_numbers(left->peer, right->peer);
}

/* 0 if the two can share a row. */
static int compare_looks(const member_t *a, const member_t *b, bool relative)
{
    int order = compare_numbers((int)a->mark, (int)b->mark);
    order = order ? order : compare_numbers(!a->dump, !b->dump);
    order = order ? order : compare_numbers(!a->other_team, !b->other_team);
    if (!order && a->other_team) {
        order = teams_compare(a->other_team, b->other_team);
        order = order ? order : strcmp(a->other_call, b->other_call);
    }
    for (int column = 0; column < MAX_COLUMNS && !order; column++)
        order = compare_cells(&a->cells[column], &b->cells[column], relative);
    return order;
}

static int compare_members(const void *left, const void *right, void *picture)
{
    const member_t *a = left;
    const member_t *b = right;
    int order = compare_looks(a, b, ((const picture_t *)picture)->has_relative_peers);
    return order ? order : compare_numbers(a->rank, b->rank);
}

/* Sorts the members, and returns the number of rows. */
static int fold(picture_t *picture, row_t *rows)
{
    member_t *members = picture->members;
    int size = picture->team->size;
    int count = 0;
    qsort_r(members, (size_t)size, sizeof(*members), compare_members, picture);
    for (int i = 0; i < size; i++)
        if (i > 0 && size > MAX_UNFOLDED_RANKS &&
            compare_looks(&members[i - 1], &members[i], picture->has_relative_peers) == 0)
            rows[count - 1].count++;
        else
            rows[count++] = (row_t){&members[i], 1};
    return count;
}

/* The gravest mark first. Among rows without one, the largest shows what is normal. */
static int compare_rows(const void *left, const void *right)
{
    const row_t *a = left;
    const row_t *b = right;
    int order = compare_numbers((int)b->members->mark, (int)a->members->mark);
    order = order ? order : compare_numbers(b->count, a->count);
    return order ? order : compare_numbers(a->members->rank, b->members->rank);
}

static void choose_rows(picture_t *picture)
{
    row_t *rows = must_allocate((size_t)picture->team->size, sizeof(row_t));
    int absolute_count = fold(picture, rows);
    picture->has_relative_peers = true;
    picture->has_relative_peers = fold(picture, rows) < absolute_count;
    int count = fold(picture, rows);
    qsort(rows, (size_t)count, sizeof(*rows), compare_rows);

    int marked = 0;
    int unmarked = 0;
    for (const row_t *row = rows; row < rows + count; row++) {
        bool is_marked = row->members->mark != MARK_NONE;
        if (++*(is_marked ? &marked : &unmarked) <= MAX_ROWS_OF_A_KIND)
            picture->rows[picture->row_count++] = *row;
        else
            *(is_marked ? &picture->hidden_marked : &picture->hidden_unmarked) += row->count;
    }
    free(rows);
}

picture_t picture_of(const job_t *job, const dumped_team_t *team)
{
    picture_t picture = {.job = job, .team = team};
    choose_columns(&picture);
    fill_members(&picture);
    choose_rows(&picture);
    return picture;
}

void picture_free(picture_t *picture)
{
    free(picture->members);
}
